"""LLaDA2.0-Uni's image tokenizer: its network, and the engine and kernels that run it."""
