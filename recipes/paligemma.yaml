# PaliGemma's published settings for transfer, with nothing frozen. Untried with the real weights, which are gated:
# accept the licence on the model's Hub page, then run `hf auth login`.
# Weights, gradients and Adam's state take 47 GB in float32. On a smaller GPU, add
#   --lora_rank 16 --freeze image --base_lr 2e-4
model: google/paligemma-3b-pt-224
mixed_precision: bf16
gradient_checkpointing: true
num_workers: 4

batch_size: 256
micro_batch_size: auto
max_epoch: 3
base_lr: 1.0e-5
warm_lr: 0
final_lr: 0
betas: [0.9, 0.999]
eps: 1.0e-8
clip_gradient: 1.0
# The published 3e-7 is the decay per step at the peak learning rate. AdamW multiplies this by the learning rate.
weight_decay: 0.03
keep_checkpoints: 2
