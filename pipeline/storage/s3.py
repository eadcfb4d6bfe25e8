"""S3, one request at a time, so that a fault repeats a page or a part and not a whole transfer."""

from __future__ import annotations

import contextlib
import io
import os
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, BinaryIO

from pipeline.errors import UsageError
from pipeline.storage.files import Connection, Entry, Guard, RangeFile, replaced
from pipeline.storage.remote import Remote, entry_of, filesystem
from pipeline.storage.retry import Retry, http_status, lacks_credentials
from pipeline.storage.urls import redact, split_url

PART_BYTES = 16 << 20
MAX_PARTS = 10_000
AWS_ENDPOINT = re.compile(r"https?://[^/]*\.(amazonaws\.com(\.cn)?|api\.aws)(:\d+)?/?")
_CHECKSUM_SETTINGS = "request_checksum_calculation", "response_checksum_validation"


class S3(Remote):
    def locate(self, url: str) -> tuple[Any, str]:
        if not url.removeprefix("s3://"):
            raise UsageError("s3:// names no bucket.")
        if split_url(url).login:
            raise UsageError(
                f"{redact(url)} has keys in its URL, where S3 takes none. Set AWS_ACCESS_KEY_ID "
                "and AWS_SECRET_ACCESS_KEY, or name a profile in storage_options."
            )
        config = {
            # The libraries' own retries would hide a back-off, which would then look like a stall.
            "retries": {"total_max_attempts": 1},
            # Other stores than AWS may reject botocore's checksums. Without one it signs the
            # body's SHA-256, so an upload is checked all the same.
            **{k: os.environ.get(f"AWS_{k.upper()}", "when_required") for k in _CHECKSUM_SETTINGS},
            **self.configured(url, "config_kwargs"),
        }
        fs, path = filesystem(url, {**self.options, "config_kwargs": config})
        fs.retries = 1
        return fs, path

    def _call(self, method: str, url: str, **arguments: Any) -> Any:
        fs, path = self.locate(url)
        bucket, _, key = path.partition("/")
        if method != "list_objects_v2":
            arguments["Key"] = key
        checksum = {}
        if "Body" in arguments and AWS_ENDPOINT.fullmatch(fs.s3.meta.endpoint_url):
            checksum["ChecksumAlgorithm"] = "CRC32"  # botocore's default. Object Lock demands one.
        try:
            return fs.call_s3(
                method, checksum, fs.s3_additional_kwargs, fs.req_kw, Bucket=bucket, **arguments
            )
        except Exception as error:
            if lacks_credentials(error):
                fs.connect(refresh=True)  # A client looks for them only when it is made.
            raise

    def _get(self, url: str, **arguments: Any) -> tuple[bytes, dict[str, Any]]:
        from fsspec.asyn import sync

        async def receive(body: Any) -> bytes:
            async with body:
                return bytes(await body.read())

        reply = self._call("get_object", url, **arguments)
        return sync(self.locate(url)[0].loop, receive, reply["Body"]), reply

    def list(self, folder: str, deep: bool, retry: Retry) -> Iterator[Entry]:
        bucket, _, key = folder.removeprefix("s3://").partition("/")
        arguments = {"Prefix": key and key + "/"} | ({} if deep else {"Delimiter": "/"})
        while True:
            page = retry(partial(self._call, "list_objects_v2", folder, **arguments))
            for item in page.get("Contents", ()):
                if not item["Key"].endswith("/"):
                    yield entry_of(f"s3://{bucket}/{item['Key']}", {**item, "size": item["Size"]})
            if not page.get("IsTruncated"):
                return
            arguments["ContinuationToken"] = page["NextContinuationToken"]

    def stat(self, url: str) -> Entry | None:
        if "/" not in url.removeprefix("s3://"):
            return None
        try:
            head = self._call("head_object", url)
        except FileNotFoundError:
            return None
        # Some servers answer for a prefix as if it were an empty object.
        if "directory" in head.get("ContentType", ""):
            return None
        return entry_of(url, {**head, "size": head["ContentLength"]})

    def open(self, url: str, offset: int) -> tuple[Connection, Entry]:
        return self.open_pinned(self.require(url), offset)

    def open_pinned(self, entry: Entry, offset: int) -> tuple[Connection, Entry]:
        return RangeFile(partial(self._read_range, entry), entry, offset), entry

    def _read_range(self, entry: Entry, start: int, end: int) -> bytes:
        try:
            data, reply = self._get(entry.url, Range=f"bytes={start}-{end - 1}")
        except OSError as error:
            if http_status(error) == 416:  # It has become shorter.
                raise replaced(entry.url) from None
            raise
        if entry_of(entry.url, {**reply, "size": entry.size}) != entry:
            raise replaced(entry.url)
        return data

    def read(self, url: str) -> bytes:
        return self._get(url)[0]

    def put(self, url: str, data: BinaryIO, guard: Guard, retry: Retry) -> None:
        def send_part(start: int, end: int, **part: Any) -> str:
            data.seek(start)
            return self._call("upload_part", url, Body=data.read(end - start), **part)["ETag"]

        size = data.seek(0, io.SEEK_END)
        if size > PART_BYTES:
            self._write_parts(url, size, send_part, guard, retry)
        else:
            data.seek(0)
            retry(partial(self._guarded, guard, "put_object", url, Body=data.read()))

    def copy(self, source: Entry, url: str, guard: Guard, retry: Retry) -> None:
        """In the same parts as `put`, since AWS's ETag depends on them.

        It is `guard` that checks the version: SeaweedFS fails `CopySourceIfMatch` on large objects.
        """
        bucket, _, key = source.url.removeprefix("s3://").partition("/")
        origin = {"Bucket": bucket, "Key": key}

        def copy_part(start: int, end: int, **part: Any) -> str:
            part |= {"CopySource": origin, "CopySourceRange": f"bytes={start}-{end - 1}"}
            return self._call("upload_part_copy", url, **part)["CopyPartResult"]["ETag"]

        if source.size > PART_BYTES:
            self._write_parts(url, source.size, copy_part, guard, retry)
        else:
            retry(partial(self._guarded, guard, "copy_object", url, CopySource=origin))

    def _write_parts(
        self, url: str, size: int, write_part: Callable[..., str], guard: Guard, retry: Retry
    ) -> None:
        part_bytes = max(PART_BYTES, -(-size // MAX_PARTS))
        upload = retry(partial(self._call, "create_multipart_upload", url))["UploadId"]
        try:
            parts = []
            for number, start in enumerate(range(0, size, part_bytes), 1):
                part = {"UploadId": upload, "PartNumber": number}
                etag = retry(partial(write_part, start, min(size, start + part_bytes), **part))
                parts.append({"PartNumber": number, "ETag": etag})
            whole = {"UploadId": upload, "MultipartUpload": {"Parts": parts}}
            retry(partial(self._guarded, guard, "complete_multipart_upload", url, **whole))
        except BaseException:
            with contextlib.suppress(Exception):
                self._call("abort_multipart_upload", url, UploadId=upload)
            raise

    def _guarded(self, guard: Guard, method: str, url: str, **arguments: Any) -> Any:
        guard()
        return self._call(method, url, **arguments)

    def create(self, url: str, data: bytes) -> None:
        try:
            self._call("put_object", url, Body=data, IfNoneMatch="*")
        except OSError as error:
            if http_status(error) == 412:
                raise FileExistsError(url) from None
            raise

    def remove(self, url: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._call("delete_object", url)
