"""`shardtok fit`: a tokenizer from a pretrained trunk and a codebook fitted to a corpus."""
