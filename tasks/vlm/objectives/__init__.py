"""What a model is trained to do. Each objective turns the model and a batch into named loss terms."""
