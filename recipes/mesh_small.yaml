# A 0.6M-parameter decoder for about a thousand low-poly meshes, on a CPU.
#   samestep train mesh --config recipes/mesh_small.yaml --train_data data/kenney_meshes --max_faces 200
tokenization: compact
architecture: llama
width: 128
layers: 3
heads: 4
max_faces: 200
turn: true
stretch: 0.3

batch_size: 8
max_epoch: 30
base_lr: 3.0e-3
warm_lr_iters: 50
weight_decay: 0.1
mixed_precision: auto

criterion: bits_per_face
eval_every_iteration: 400
save_every_epochs: 5
log_every: 50
