"""Which examples are for training, validation and testing, for every kind of data."""
