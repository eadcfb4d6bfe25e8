"""LLaDA2.0-Uni's image tokenizer."""
