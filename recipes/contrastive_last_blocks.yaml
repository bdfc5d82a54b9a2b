# Tunes the last blocks of SigLIP. The frozen ones run once for each image and text, so this suits a CPU.
# Its learning rate and length are a starting point, and have not been tuned.
model: google/siglip-base-patch16-224
# A text block costs a third of an image block.
train_last_blocks: [1, 2]
patch_dropout: 0.5
mixed_precision: auto

batch_size: 64
micro_batch_size: 16
max_epoch: 4
# The first updates shift all similarities together. InfoNCE ignores that, and the sigmoid loss does not.
loss: infonce
base_lr: 3.0e-5
warm_lr_iters: 10
weight_decay: 0
keep_checkpoints: 2
