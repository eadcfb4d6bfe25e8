"""S3, one request at a time, so that a fault repeats a page or a part and not a whole transfer."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, BinaryIO

from pipeline.errors import UsageError
from pipeline.storage.entry import Entry, Retry
from pipeline.storage.faults import s3_status
from pipeline.storage.remote import Remote, entry_of, filesystem

PART_BYTES = 16 << 20
MAX_PARTS = 10_000


class S3(Remote):
    def locate(self, url: str) -> tuple[Any, str]:
        if not url.removeprefix("s3://"):
            raise UsageError("s3:// names no bucket.")
        # The libraries' own retries would hide a back-off, which would then look like a stall.
        config = {"retries": {"total_max_attempts": 1}, **self._configured("config_kwargs")}
        fs, path = filesystem(url, {**self.options, "config_kwargs": config})
        fs.retries = 1
        return fs, path

    def _configured(self, key: str) -> dict[str, Any]:
        from fsspec.config import conf

        return {**conf.get("s3", {}).get(key, {}), **self.options.get(key, {})}

    def _call(self, method: str, url: str, **arguments: Any) -> Any:
        fs, path = self.locate(url)
        bucket, _, key = path.partition("/")
        if method != "list_objects_v2":
            arguments["Key"] = key
        return fs.call_s3(method, fs.req_kw, Bucket=bucket, **arguments)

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

    def open(self, url: str, offset: int) -> tuple[BinaryIO, Entry]:
        fs, path = self.locate(url)
        # s3fs sends the ETag of `details` with each read, so two versions are never mixed.
        file = fs.open(path, "rb", cache_type="none")
        if file.details["type"] != "file":
            raise FileNotFoundError(url)
        file.seek(offset)
        return file, entry_of(url, file.details)

    def read(self, url: str) -> bytes:
        fs, path = self.locate(url)
        return bytes(fs.cat_file(path, max_concurrency=1))

    def put(self, url: str, data: BinaryIO, guard: Callable[[], None], retry: Retry) -> None:
        def guarded(method: str, **arguments: Any) -> None:
            guard()
            self._call(method, url, **arguments)

        size = data.seek(0, io.SEEK_END)
        data.seek(0)
        if size <= PART_BYTES:
            retry(partial(guarded, "put_object", Body=data.read()))
            return
        part_bytes = max(PART_BYTES, -(-size // MAX_PARTS))
        upload = retry(partial(self._call, "create_multipart_upload", url))["UploadId"]
        try:
            parts = []
            for number, body in enumerate(iter(partial(data.read, part_bytes), b""), 1):
                part = {"UploadId": upload, "PartNumber": number, "Body": body}
                reply = retry(partial(self._call, "upload_part", url, **part))
                parts.append({"PartNumber": number, "ETag": reply["ETag"]})
            whole = {"UploadId": upload, "MultipartUpload": {"Parts": parts}}
            retry(partial(guarded, "complete_multipart_upload", **whole))
        except BaseException:
            with contextlib.suppress(Exception):
                self._call("abort_multipart_upload", url, UploadId=upload)
            raise

    def create(self, url: str, data: bytes) -> None:
        try:
            self._call("put_object", url, Body=data, IfNoneMatch="*")
        except OSError as error:
            if s3_status(error) == 412:
                raise FileExistsError(url) from None
            raise

    def remove(self, url: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._call("delete_object", url)
