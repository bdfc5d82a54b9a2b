# A detector for a CPU, from a COCO, YOLO or Pascal VOC folder of a few hundred images. It needs the detection extra.
image_model: microsoft/resnet-18
image_layers: 3
image_size: 320
text_model: tiny
box_pointer: true
image_grid: 0
width: 96
layers: 1
max_length: 1024

min_crop_area: 0.6
box_flips: horizontal

batch_size: 4
max_steps: 700
base_lr: 2.0e-3
tower_lr: 2.0e-4
weight_decay: 0.05
eval_every_iteration: 350
save_every: 350
save_every_epochs: 0

criterion: map50
val_answers: 100
shuffled_images: true
