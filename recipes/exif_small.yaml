# Two small towers from scratch, for a CPU and some hundreds of photos. Nothing is downloaded.
image_model: tiny
text_model: tiny
patch_size: 48
patches_per_photo: 8
# A few photos cannot teach the meaning of thirty tags, and a short text leaves the time to the image tower.
tags: [Make, Model, Software, ExposureTime, FNumber, ISO, FocalLength]

# Patches of one photo must agree whatever they show, also after the photo was saved again or resized.
agreement: 3
resave_share: 0.3
resize_share: 0.1
flip: true
# A false alarm rate of 0.05 takes at least 19.
calibration_photos: 30

# Counted in steps, so that a small set gets as many as a large one.
batch_size: 24
max_steps: 1200
base_lr: 1.5e-3
eval_every_iteration: 100
save_every: 200
save_every_epochs: 0
