# Distils SigLIP into a student that sees images at half of the size, and so runs over four times as fast.
# Images alone are enough. With texts too, add --max_text_length 28 for a faster text tower.
teacher: google/siglip-base-patch16-224
image_size: 112
mixed_precision: auto
