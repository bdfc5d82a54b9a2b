"""Masked pre-training and classification of multichannel recordings."""
