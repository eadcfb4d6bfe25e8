"""The task of `shardtok run`: read, filter, decode, score with CLIP, encode and write."""
