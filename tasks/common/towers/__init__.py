"""Pretrained image and text models as functions from inputs to features."""
