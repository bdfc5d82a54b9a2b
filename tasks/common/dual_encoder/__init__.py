"""Two towers that embed an image and its text in one space. The contrastive and exif tasks train it."""
