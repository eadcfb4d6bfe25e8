# From a public bucket to an S3-compatible server, whose keys each node has under a profile.
input: s3://a-public-bucket/corpus
output: s3://my-bucket/tokens
storage_options:
  input:
    anon: true
  output:
    endpoint_url: https://storage.example.com
    profile: my-storage
