# Short answers from a few thousand questions, on a CPU: a one-layer decoder on a frozen image tower.
image_model: facebook/dinov2-small
text_model: tiny
freeze: image
image_size: 112
image_grid: 2
width: 128
layers: 1
mlp_ratio: 1
mixed_precision: auto

# With few images, the model would soon memorise each one. So they get dropout and a low learning rate.
image_dropout: 0.5
projector_lr: 5.0e-5
embedding_lr: 1.0e-2
base_lr: 5.0e-4
weight_decay: 0.1

batch_size: 64
max_steps: 600
eval_every_iteration: 200
save_every: 200
save_every_epochs: 0

# The likeliest complete answer, however short, is the best guess at an exact match.
num_beams: 3
length_penalty: 0
max_new_tokens: 16
val_answers: 1000
shuffled_images: true
