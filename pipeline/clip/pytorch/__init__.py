"""The PyTorch back end of the CLIP interface, for networks of transformers and open_clip."""
