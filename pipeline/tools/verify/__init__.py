"""`shardtok verify`: compares an output with its receipts, and marks what must be redone."""
