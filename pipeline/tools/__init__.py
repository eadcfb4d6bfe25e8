"""Tools for the operator, one for each command."""
