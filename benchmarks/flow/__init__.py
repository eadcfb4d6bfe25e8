"""The measures of `benchmarks/pipeline.py`."""
