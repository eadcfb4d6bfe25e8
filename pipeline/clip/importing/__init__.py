"""Checkpoints in their authors' own layouts, turned into open_clip's."""
