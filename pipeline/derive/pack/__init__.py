"""Packs samples into sequences of one length, for the language model."""
