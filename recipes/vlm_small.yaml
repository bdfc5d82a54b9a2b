# A captioner for a CPU: a small new decoder on a frozen image tower, which embeds each picture once.
image_model: facebook/dinov2-small
text_model: tiny
freeze: image
image_size: 112
image_grid: 2
image_dropout: 0.3
width: 160
layers: 2
vocab_size: 2500
prompt: ""
mixed_precision: auto

batch_size: 96
max_steps: 1400
base_lr: 1.5e-3
embedding_lr: 1.0e-2
weight_decay: 0.1
eval_every_iteration: 350
save_every: 350
save_every_epochs: 0

criterion: cider
num_beams: 3
max_new_tokens: 32
shuffled_images: true
