"""shardtok's exceptions. Each message names the thing, the cause and the next step."""

from __future__ import annotations


class ShardtokError(Exception):
    """A failure that the command line reports without a traceback."""

    exit_status = 1


class UsageError(ShardtokError, ValueError):
    """A bad option, model, input or output: the work cannot start."""

    exit_status = 2


class LeaseError(ShardtokError):
    """Another run is writing this output."""

    exit_status = 3


class StorageError(ShardtokError):
    """Storage did not answer, even after backing off."""


class NotFoundError(StorageError):
    """The file or its bucket does not exist."""


class RefusedError(StorageError):
    """Storage will not do it, however often it is asked: denied access, or a full disk."""


class ReplacedError(StorageError):
    """A file changed while it was being read."""


class DeviceError(ShardtokError):
    """The device failed, and the process that holds it cannot be trusted any more."""


class DataError(ShardtokError):
    """A fault in the data. `reason` is a stable word, and `detail` is for people."""

    def __init__(self, reason: str, detail: str, field: str | None = None) -> None:
        super().__init__(reason, detail, field)
        self.reason = reason
        self.detail = detail
        self.field = field

    def __str__(self) -> str:
        return f"{self.detail} ({self.reason})"


class SampleError(DataError):
    """One sample is unreadable. It is skipped and recorded, and its shard goes on."""


class ShardError(DataError):
    """A shard cannot be done as it is, so another attempt would not help."""


class Interrupted(KeyboardInterrupt):
    """SIGINT or SIGTERM stopped the work. Like its parent, it passes `except Exception`."""

    def __init__(self, signal_number: int, message: str = "") -> None:
        super().__init__(message)
        self.signal_number = signal_number
        self.exit_status = 128 + signal_number
