"""Where a model's weights are, and in which precision: in files until needed, then on the device."""
