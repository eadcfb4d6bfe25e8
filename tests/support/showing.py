"""For the tests of `show`."""

from tests.support.commands import shardtok_here

CAPTION = "two lines\nstatus    forged \x1b[31m"


def show(*arguments, status=0):
    done = shardtok_here("show", *arguments)
    assert done.returncode == status, done.stderr
    return done
