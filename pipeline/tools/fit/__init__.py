"""`shardtok fit`: a tokenizer from a pretrained trunk and a codebook fitted to a corpus."""

NOT_LLADA = "Its ids are not LLaDA2.0-Uni's, and mean nothing to that language model."
NOTE_FILE = "README.md"  # Says so beside the weights, and is written last.
