"""Files with atomic writes, on any fsspec filesystem."""

import errno
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import datetime
from io import BufferedReader, RawIOBase
from posixpath import basename, dirname
from tempfile import SpooledTemporaryFile
from typing import IO, Any, BinaryIO, cast
from uuid import uuid4

from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

MIN_FREE_BYTES = 2**28
"""Left free on a service's disk. Redis may share it, and must still record failures and deletes."""
PARTIAL_FILE_SUFFIX = ".draft"
MARKER_DIRECTORY = "marks"
_READ_AHEAD_BYTES = 2**20
_MAX_SPOOLED_BYTES = 2**23


class StoreError(OSError):
    """The filesystem failed, for another reason than a missing file or a full disk."""


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


@contextmanager
def use_private_umask() -> Iterator[None]:
    """Files that this process creates in the block are accessible only to its own account."""
    previous_umask = os.umask(0o077)
    try:
        yield
    finally:
        os.umask(previous_umask)


class _Reader(RawIOBase):
    """Wraps a file of any filesystem, and makes each read inside `guard()`."""

    def __init__(self, file: Any, guard: Callable[[], AbstractContextManager[None]]) -> None:
        self._file, self._guard = file, guard

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return int(self._file.seek(offset, whence))

    def readinto(self, buffer: Any) -> int:
        with self._guard():
            return int(self._file.readinto(buffer))

    def readall(self) -> bytes:
        with self._guard():
            return bytes(self._file.read())

    def close(self) -> None:
        self._file.close()
        super().close()


class _Writer(RawIOBase):
    """Like `_Reader`. Closing it leaves `file` open."""

    def __init__(self, file: Any, guard: Callable[[], AbstractContextManager[None]]) -> None:
        self._file, self._guard = file, guard

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return int(self._file.tell())

    def write(self, data: Any) -> int:
        with self._guard():
            return int(self._file.write(data))


class BlobStore:
    """Any method may raise `StoreError`."""

    def __init__(self, url: str, *, durable: bool) -> None:
        """With `durable`, a write to a local disk survives a power cut once it has returned."""
        # Other processes write here too, so a cached listing would go stale.
        self._fs, self._root = url_to_fs(url, use_listings_cache=False)
        self._uses_fsync = durable and isinstance(self._fs, LocalFileSystem)
        self._active_calls: list[None] = []  # a list, since `append` and `pop` are atomic
        self.marker_path: str | None = None
        """A file that always exists. Without it, an unmounted store would just look empty."""

    @property
    def is_in_use(self) -> bool:
        """Whether a thread is waiting for the filesystem."""
        return bool(self._active_calls)

    @contextmanager
    def create(
        self, path: str, get_final_path: Callable[[], str] | None = None
    ) -> Iterator[BinaryIO]:
        """`get_final_path`, called once the file is written, renames it within its directory."""
        partial_path = f"{path}.{uuid4().hex}{PARTIAL_FILE_SUFFIX}"
        with self._guard_call():
            if self._uses_fsync:  # or the directories would be made under an empty mount point
                self._check_marker()
            self._fs.makedirs(dirname(f"{self._root}/{path}"), exist_ok=True)
            file = self._fs.open(f"{self._root}/{partial_path}", "wb")
        try:
            yield cast(BinaryIO, _Writer(file, self._guard_call))
            final_path = f"{self._root}/{get_final_path() if get_final_path else path}"
            with self._guard_call():
                self._commit(file, f"{self._root}/{partial_path}", final_path)
        except BaseException:
            with suppress(OSError), self._guard_call():  # a full disk fails the flush too
                file.close()
            with suppress(StoreError):  # `cleanup` deletes it after the outage
                self.remove(partial_path)
            raise

    def _commit(self, file: BinaryIO, partial_path: str, final_path: str) -> None:
        if self._uses_fsync:
            file.flush()
            os.fsync(file.fileno())
        file.close()
        if (free_bytes := self.get_free_bytes()) is not None and free_bytes < MIN_FREE_BYTES:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        self._fs.mv(partial_path, final_path)
        if self._uses_fsync:
            directory = os.open(dirname(final_path), os.O_RDONLY)
            try:
                os.fsync(directory)
            finally:
                os.close(directory)

    def check_writable(self) -> None:
        """Write an empty file and remove it. Raises `OSError`."""
        path = f"{MARKER_DIRECTORY}/probe-{uuid4().hex}"
        self.write(path, b"")
        self.remove(path)

    def check_health(self) -> None:
        """Like `check_writable`, but a full disk passes, since it is not an outage."""
        try:
            self.check_writable()
        except OSError as error:
            if not is_disk_full(error):
                raise

    def has_other_markers(self) -> bool:
        """Whether a service with another Redis has used this store, and so may own files in it."""
        names = filter(str.isalnum, self.list_names(MARKER_DIRECTORY))
        return any(f"{MARKER_DIRECTORY}/{name}" != self.marker_path for name in names)

    def get_free_bytes(self) -> int | None:
        """None unless the store is a durable one on a local disk."""
        with self._guard_call():
            return shutil.disk_usage(self._root).free if self._uses_fsync else None

    def write(self, path: str, data: bytes) -> None:
        with self.create(path) as file:
            file.write(data)

    def read(self, path: str) -> bytes:
        with self._guard_call():
            data: bytes = self._fs.cat_file(f"{self._root}/{path}")
        return data

    def open(self, path: str) -> IO[bytes]:
        """Open a seekable file for reading."""
        with self._guard_call():
            file = self._fs.open(f"{self._root}/{path}", "rb", block_size=_READ_AHEAD_BYTES)
        return BufferedReader(_Reader(file, self._guard_call))

    def open_scratch_file(self) -> IO[bytes]:
        """An unnamed file. A large one is on this disk if it is local, since /tmp may be memory."""
        is_local = isinstance(self._fs, LocalFileSystem)
        return SpooledTemporaryFile(_MAX_SPOOLED_BYTES, dir=self._root if is_local else None)

    def exists(self, path: str) -> bool:
        with suppress(FileNotFoundError), self._guard_call():
            return bool(self._fs.info(f"{self._root}/{path}"))
        return False

    def stat(self, path: str) -> tuple[int, datetime]:
        """Return the file's size in bytes and its modification time."""
        with self._guard_call():
            return self._fs.size(f"{self._root}/{path}"), self._fs.modified(f"{self._root}/{path}")

    def list_names(self, path: str) -> list[str]:
        with suppress(FileNotFoundError), self._guard_call():
            return [basename(entry) for entry in self._fs.ls(f"{self._root}/{path}", detail=False)]
        return []

    def remove(self, path: str) -> None:
        with suppress(FileNotFoundError), self._guard_call():
            try:
                self._fs.rm(f"{self._root}/{path}", recursive=True)
            except OSError as error:
                # A worker that is still writing there will find the job ended, and clean up.
                if error.errno not in (errno.ENOTEMPTY, errno.EISDIR):
                    raise

    @contextmanager
    def _guard_call(self) -> Iterator[None]:
        """Turn the filesystem's failures, whose classes differ by backend, into `StoreError`."""
        self._active_calls.append(None)
        try:
            try:
                yield
            except FileNotFoundError:
                self._check_marker()
                raise
        except Exception as error:
            if isinstance(error, FileNotFoundError | StoreError) or is_disk_full(error):
                raise
            reason = getattr(error, "strerror", None) or str(error)
            raise StoreError(getattr(error, "errno", None) or errno.EIO, reason) from error
        finally:
            self._active_calls.pop()

    def _check_marker(self) -> None:
        if self.marker_path and not self._fs.exists(f"{self._root}/{self.marker_path}"):
            raise StoreError(errno.ENODEV, "its files are missing; check that it is mounted")
