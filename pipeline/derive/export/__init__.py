"""Writes an output in the formats of other programs. `api` picks one of the other files."""
