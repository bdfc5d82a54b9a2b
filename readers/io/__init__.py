"""Getting at bytes: paths, URLs, downloads and the cache."""
