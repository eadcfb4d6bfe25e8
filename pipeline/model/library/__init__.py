"""Encoders whose networks `transformers` and `diffusers` ship. Only workers import those."""
