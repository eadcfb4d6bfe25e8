"""Triton kernels for NVIDIA GPUs from Ampere on. Importing one of these modules needs Triton.

Each token's result is summed in a fixed order, so it does not depend on the rest of the batch.
"""
