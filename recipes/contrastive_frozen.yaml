# Small heads on two frozen towers. Each picture and caption is embedded once, so this suits a CPU.
image_model: facebook/dinov2-small
text_model: sentence-transformers/all-MiniLM-L6-v2
freeze: both
image_size: 112
whole_picture: true
image_pooling: own_and_mean
head: mlp
head_dropout: 0.2
mixed_precision: auto

# Counted in steps, so that a small set gets as many as a large one; best/ keeps the moment before it overfits.
batch_size: 512
max_steps: 800
base_lr: 1.0e-3
weight_decay: 0.1
eval_every_iteration: 50
save_every: 200
save_every_epochs: 0
