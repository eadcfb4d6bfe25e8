"""The stored format, with one reader, one writer and one codec for its fields."""
