# DPO with LoRA on SmolVLM's language model. At 256 pixels an image is 16 tokens, embedded once, which a CPU can afford.
# On a GPU, raise --image_size: 512 is one full tile, and 2048 is the model's own setting.
model: HuggingFaceTB/SmolVLM-256M-Instruct
objective: dpo
image_size: 256
freeze: image
lora_rank: 8
mixed_precision: auto

base_lr: 2.0e-4
max_epoch: 1
weight_decay: 0
