"""Finding the regions of a photo that came from another photo, with a trained model."""
