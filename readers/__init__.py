"""Users' files to examples. Nothing here knows a model."""
