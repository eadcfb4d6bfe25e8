"""Hands tokens to training: datasets, packed sequences and exports."""
