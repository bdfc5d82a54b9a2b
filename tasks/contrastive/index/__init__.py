"""Tables of embeddings: writing one for `samestep embed`, and searching it exactly."""

from samestep.tasks.contrastive.index.searching import Index

__all__ = ["Index"]
