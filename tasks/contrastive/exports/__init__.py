"""A contrastive model in the formats of other libraries. Each module writes one, and runs what it wrote."""
