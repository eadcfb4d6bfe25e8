# A corpus on S3 that grows. Each run does only the shards that are new or changed.
# The keys are the options of `shardtok run`, and a flag wins over its key.
input: s3://my-bucket/corpus
output: s3://my-bucket/tokens
view: native:800

# Start with the first GPU that joins, and ask the autoscaler for up to eight.
workers: "1:8"
