"""`shardtok report`: one page that shows an output, and needs no network."""
