"""EXIF as Language: match patches to their photo's metadata, then find regions that came from another photo."""
