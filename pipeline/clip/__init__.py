"""The optional CLIP stage: scores, labels and embeddings from CLIP-family models."""
