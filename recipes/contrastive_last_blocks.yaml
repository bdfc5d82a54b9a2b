# Tunes the last blocks of SigLIP. The frozen ones run once for each image and text, so this suits a CPU.
# On a GPU, leave out patch_dropout and train more blocks: each gained a few points of recall.
model: google/siglip-base-patch16-224
train_last_blocks: [1]
patch_dropout: 0.5
mixed_precision: auto

micro_batch_size: auto
max_epoch: 5
# The first updates shift all similarities together. InfoNCE ignores that, and the sigmoid loss does not.
loss: infonce
base_lr: 1.0e-4
warm_lr_iters: 10
weight_decay: 0
keep_checkpoints: 2
