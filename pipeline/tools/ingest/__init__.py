"""Makes input shards from a folder or a zip of images, and their captions."""
