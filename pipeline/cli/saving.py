"""The one file that `report` or `show` writes."""

from __future__ import annotations

from collections.abc import Callable

from pipeline.errors import StorageError, UsageError
from pipeline.output.layout import Output
from pipeline.storage import Storage, below, normalize, protocol, redact


def saver(output: Output, flag: str, file: str, endings: tuple[str, ...]) -> Callable[[bytes], str]:
    """Refuses a name that could replace a file of the output. The result writes, and names it."""
    url = normalize(file)
    if below(output.url, url) and not url.lower().endswith(endings):
        raise UsageError(
            f"{flag} {redact(url)} lies in the output, so it must end in {endings[0]}."
        )

    def save(data: bytes) -> str:
        try:
            (output.storage if protocol(url) == protocol(output.url) else Storage()).put(url, data)
        except StorageError as error:
            raise UsageError(f"bad {flag}: {error}") from None
        return redact(url)

    return save
