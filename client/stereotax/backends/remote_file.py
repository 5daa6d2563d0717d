"""An artifact on a service as a seekable file, so that only the parts in use are downloaded."""

import os
from io import BufferedReader, RawIOBase
from typing import IO, Any

from stereotax.backends.http import Connection

_REQUEST_BYTES = 2**23


def open_remote_file(connection: Connection, path: str) -> IO[bytes]:
    """Raises `NotFound` immediately if the file does not exist."""
    file = BufferedReader(_RangeReader(connection, path), _REQUEST_BYTES)
    file.peek()
    return file


class _RangeReader(RawIOBase):
    """Each read is one request, which the connection retries if the service is unreachable."""

    def __init__(self, connection: Connection, path: str) -> None:
        self._connection, self._path = connection, path
        self._offset = 0
        self._size: int | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._offset, os.SEEK_END: self._size or 0}
        self._offset = origins[whence] + offset
        return self._offset

    def readinto(self, buffer: Any) -> int:
        if self._size is not None and self._offset >= self._size:
            return 0
        stop = self._offset + min(len(buffer), _REQUEST_BYTES)
        headers = {"Range": f"bytes={self._offset}-{stop - 1}"}
        response = self._connection.request("GET", self._path, headers=headers)
        data = response.content
        if content_range := response.headers.get("Content-Range"):
            self._size = int(content_range.rpartition("/")[2])
        else:  # a proxy may ignore the range
            self._size, data = len(data), data[self._offset : stop]
        buffer[: len(data)] = data
        self._offset += len(data)
        return len(data)
