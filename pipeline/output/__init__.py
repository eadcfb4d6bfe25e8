"""Format 1: the layout of an output, its recipe, receipts, lease and indexes."""
