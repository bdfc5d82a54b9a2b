# The towers and settings of EXIF as Language (Zheng, Shrivastava and Owens, CVPR 2023), which trained on 1.5M photos.
image_model: microsoft/resnet-50
text_model: distilbert/distilbert-base-uncased
head: linear  # 2048 to 768 on the image tower; the text tower has none
patch_size: 124
min_tag_share: 0.49
min_tags: 11
temperature: 0.01  # CLIP's scale of 100
fixed_temperature: true

# The gradient cache computes the global batch's loss in the memory of one micro-batch.
batch_size: 1024
micro_batch_size: auto
max_epoch: 100
warm_lr_epochs: 5
optimizer: adam
base_lr: 1.0e-4
tower_lr: 1.0e-4
final_lr: 1.0e-7
betas: [0.9, 0.98]
eps: 1.0e-6
weight_decay: 1.0e-4
clip_gradient: 0
mixed_precision: auto
