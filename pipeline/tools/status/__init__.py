"""`shardtok status`: what an output holds, and who is writing it. Nothing here writes."""
