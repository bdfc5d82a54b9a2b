# Tunes the last blocks of SigLIP. The frozen ones run once for each image and text, so this suits a CPU.
model: google/siglip-base-patch16-224
# A text block costs a third of an image block.
train_last_blocks: [1, 2]
patch_dropout: 0.5
mixed_precision: auto

batch_size: 64
micro_batch_size: 16
max_epoch: 4
base_lr: 1.0e-4
weight_decay: 0
keep_checkpoints: 2
