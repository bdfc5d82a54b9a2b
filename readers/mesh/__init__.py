"""Triangle meshes, from the files that users have."""
