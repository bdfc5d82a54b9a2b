"""Small helpers for the tests of meshes."""

from samestep.readers.mesh.sources import list_meshes
from samestep.tasks.mesh.options import MeshDataOptions
from samestep.tasks.mesh.store import prepare
from samestep.tasks.mesh.tokenization.walks import BOS, EOS, WALKS


def read_meshes(path, **options):
    """The usable meshes under a path, and the bad ones."""
    return prepare(list_meshes(path, "utf-8").files, MeshDataOptions(**options))


def decode(tokens, tokenization):
    """The ordered mesh that tokens from BOS to EOS describe."""
    walk = WALKS[tokenization]()
    for token in tokens:
        if token not in (BOS, EOS):
            walk.push(int(token))
    return walk.mesh()
