"""Images that crash, hang or hold up the process that opens them. Elsewhere they are ordinary."""

import os
import re
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
_MARK = re.compile(rb"<fault:([a-z-]+):([^>]*)>$")


def faulty_decoder():
    """The environment in which the marks below take effect."""
    paths = [Path(__file__).parent / "site", ROOT]
    return {"PYTHONPATH": os.pathsep.join(map(str, paths))}


def marked(image, fault, folder=""):
    """`segfault`, `hang`, `freeze` (with the GIL held) and `gate`, or `hang-once` and so on.

    Each process that meets it leaves a file in `folder`. A gate opens once `folder/open` exists.
    """
    if folder:
        Path(folder).mkdir(exist_ok=True)
    return image + f"<fault:{fault}:{folder}>".encode()


def visitors(folder):
    """The ids of the processes that met the mark, the first one first."""
    files = sorted(Path(folder).glob("*.pid"), key=lambda path: path.stat().st_mtime_ns)
    return [int(path.stem) for path in files]


def infect_decoder():
    from pipeline.images import containers

    find_format = containers.find_format

    def faulty(data):
        if mark := _MARK.search(data[-400:]):
            _strike(mark[1].decode(), mark[2].decode())
        return find_format(data)

    containers.find_format = faulty


def _strike(fault, folder):
    import ctypes
    import resource

    if fault.endswith("-once") and visitors(folder):
        return
    if folder:
        Path(folder, f"{os.getpid()}.pid").touch()
    if fault.startswith("segfault"):
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        ctypes.string_at(0)
    elif fault.startswith("freeze"):
        ctypes.PyDLL(None).sleep(3600)
    while not Path(folder, "open").exists():
        time.sleep(0.05)
