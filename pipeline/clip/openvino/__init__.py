"""The OpenVINO back end of the CLIP interface."""
