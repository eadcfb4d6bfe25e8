"""On the PYTHONPATH, this gives the decoder of every Python process the faults of a bad library."""

from tests.support.faults import infect_decoder

infect_decoder()
