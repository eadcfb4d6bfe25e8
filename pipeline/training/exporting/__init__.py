"""Writes an output in the formats of other programs."""
