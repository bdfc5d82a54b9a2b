# MeshXL's 1.3B decoder, tokenization and optimizer. The batch and the length are ours: set them to suit your data.
#   accelerate launch --config_file accelerate_configs/deepspeed_zero2.yaml train/mesh.py \
#       --config recipes/mesh_1.3b.yaml --train_data FOLDER
tokenization: meshxl
architecture: opt
width: 2048
layers: 24
heads: 32
dropout: 0.1
max_faces: 800
turn: false
stretch: 1.0

batch_size: 64
micro_batch_size: auto
max_epoch: 100
base_lr: 1.0e-4
warm_lr: 1.0e-6
warm_lr_iters: 1000
final_lr: 1.0e-6
weight_decay: 0.1
clip_gradient: 0.1
mixed_precision: bf16

criterion: perplexity
eval_every_iteration: 2000
sheet_samples: 6
