# LoRA on SmolVLM's language model. At 256 pixels an image is 16 tokens, embedded once, which a CPU can afford.
# On a GPU, raise --image_size: 512 is one full tile, and 2048 is the model's own setting.
model: HuggingFaceTB/SmolVLM-256M-Instruct
image_size: 256
freeze: image
lora_rank: 8
mixed_precision: auto

batch_size: 8
base_lr: 5.0e-4
weight_decay: 0
val_answers: 64
