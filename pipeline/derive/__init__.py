"""Tasks that make one output from another: `pack` and `export`."""
