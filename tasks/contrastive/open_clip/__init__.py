"""open_clip's models, which open_clip itself builds, reads and runs. Importing these modules does not need it."""
