"""The image tokenizer: its checkpoint, its network, and the engine that runs it."""
