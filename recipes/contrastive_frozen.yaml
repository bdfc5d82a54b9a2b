# Small heads on two frozen towers. Each picture and caption is embedded once, so this suits a CPU.
image_model: facebook/dinov2-small
text_model: sentence-transformers/all-MiniLM-L6-v2
freeze: both
image_size: 126
whole_picture: true
image_pooling: own_and_mean
head: mlp
head_dropout: 0.4
text_head_dropout: 0.1
fixed_temperature: true
mixed_precision: auto

# Counted in steps, so that a small set gets as many as a large one; best/ keeps the moment before it overfits.
batch_size: 512
max_steps: 300
base_lr: 2.0e-3
weight_decay: 0.1
eval_every_iteration: 25
save_every: 100
save_every_epochs: 0
