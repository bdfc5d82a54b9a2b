"""What an index has besides its source's columns. Stored indexes have these names, so they never change."""

EMBEDDING = "embedding"
IMAGE_FILE = "embedded_file"  # an absolute path
IMAGE_PART = "embedded_part"  # of an image inside a shard: the file, an offset and a size
TEXT = "embedded_text"  # where a row has several

# In a Parquet file's metadata. Any of them may be absent.
SPACE_KEY = b"samestep_model"
MODALITY_KEY = b"samestep_embedded"
IMAGE_COLUMN_KEY = b"samestep_image_column"
