# Two sizes in one pass, as KEY.lo.tokens.npy and KEY.hi.tokens.npy, without thumbnails and banners.
input: s3://my-bucket/corpus/{00000..00999}.tar
output: s3://my-bucket/tokens/two-views
view:
  - lo=square:256
  - hi=bucket:512
min_side: 256
max_aspect: 3

# Fail a shard in which more than one sample in twenty is unreadable.
max_skipped: 0.05
workers: "1:8"
