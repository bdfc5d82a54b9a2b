"""Image-text contrastive learning."""
