"""Tools for the operator, one for each command."""

from collections.abc import Callable

ShowProgress = Callable[[float, float, str], None]
"""Takes the amount that is done, the total, and a note."""
