"""Meshes from point clouds: the decoder picks each face's corners among candidates that the cloud suggests."""
