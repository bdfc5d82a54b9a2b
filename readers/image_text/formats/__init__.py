"""One module for each way in which images and texts are stored."""
