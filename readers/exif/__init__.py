"""Photos with their EXIF, and the test sets of splice detection."""
