"""Artifacts: safetensors files, named by their SHA-256, in a directory for each owner."""

import re
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from hashlib import sha256
from typing import IO

from stereotax_schemas import limits
from stereotax_schemas.errors import InvalidSpec, NotFound, StereotaxError, TooLarge
from stereotax_schemas.limits import format_size
from stereotax_schemas.records.artifacts import ArtifactInfo
from stereotax_schemas.records.lenses import LensInfo, ListedLens
from stereotax_schemas.records.users import Limits
from stereotax_schemas.tensor_files import (
    LENGTH_BYTES,
    get_file_size,
    get_header_size,
    make_format_error,
    read_header,
    validate_header,
)
from stereotax_schemas.version import FORMAT
from stereotax_store.blobs.blob_store import BlobStore

_ID_PATTERN = re.compile("[0-9a-f]{64}")
_SUFFIX = ".safetensors"

Upload = Generator[None, bytes, str]
"""Receives a file's blocks and then `b""`, and returns its id. Closing it stores nothing."""


def make_artifact_not_found_error(artifact_id: str) -> NotFound:
    return NotFound(f'you have no artifact "{artifact_id:.80}"')


def send_block(upload: Upload, block: bytes) -> str | None:
    """Return the artifact's id if `block` is empty, which ends the file."""
    try:
        return upload.send(block)
    except StopIteration as stop:
        return str(stop.value)


class ArtifactWriter:
    def __init__(self, file: IO[bytes]) -> None:
        self.byte_count = 0
        self.report_progress: Callable[[int], None] = lambda _: None
        self._file, self._hash = file, sha256()

    @property
    def artifact_id(self) -> str:
        return self._hash.hexdigest()

    def write(self, data: bytes) -> None:
        self._hash.update(data)
        self._file.write(data)
        self.byte_count += len(data)
        self.report_progress(self.byte_count)


class ArtifactFiles:
    def __init__(self, blobs: BlobStore, owner: str) -> None:
        self.blobs = blobs
        self.owner = owner
        self.directory = f"artifacts/{FORMAT}/{owner}"

    def open(self, artifact_id: str) -> IO[bytes] | None:
        try:
            return self.blobs.open(self._get_path(artifact_id))
        except FileNotFoundError:
            return None

    def open_existing(self, artifact_id: str) -> IO[bytes]:
        if file := self.open(artifact_id):
            return file
        raise make_artifact_not_found_error(artifact_id)

    def open_scratch_file(self) -> IO[bytes]:
        return self.blobs.open_scratch_file()

    def has(self, artifact_id: str) -> bool:
        return self.find_info(artifact_id) is not None

    @contextmanager
    def create(self, size: int, lifetime: float | None = None) -> Iterator[ArtifactWriter]:
        """Store a file of `size` bytes. With a `lifetime` in seconds, a service may delete it."""
        with self.blobs.create(
            f"{self.directory}/new", lambda: self._get_path(writer.artifact_id)
        ) as file:
            writer = ArtifactWriter(file)
            yield writer
            assert writer.byte_count == size

    def put(self, data: bytes) -> str:
        with self.create(len(data)) as writer:
            writer.write(data)
        return writer.artifact_id

    def start_upload(self, lifetime: float | None = None) -> Upload:
        """Like `create`, for a user's file, which is validated as soon as its header arrives."""
        upload = self._receive_file(lifetime)
        next(upload)
        return upload

    def upload(self, blocks: Iterable[bytes]) -> str:
        with closing(self.start_upload()) as upload:
            for block in filter(None, blocks):
                send_block(upload, block)
            return str(send_block(upload, b""))

    def get_limits(self) -> Limits:
        return Limits(artifact_bytes=limits.MAX_FILE_BYTES, capture_bytes=limits.MAX_FILE_BYTES)

    def reserve_captures(self, size: int) -> None:
        """Called before a job is computed. Raises unless its captures of `size` bytes will fit."""
        self.check_capture_size(size)

    def check_capture_size(self, size: int) -> None:
        if size > (limit := self.get_limits().capture_bytes):
            raise InvalidSpec(
                f"measures: the captures would exceed the limit of {format_size(limit)}; capture "
                "fewer layers or positions, reduce them, split the job, or ask an admin to raise it"
            )

    def check_upload_size(self, size: int) -> None:
        if size > (limit := self.get_limits().artifact_bytes):
            raise TooLarge(
                f"artifact: {format_size(size)} exceeds the limit of {format_size(limit)}; split "
                "it into several artifacts, or ask an admin to raise it"
            )

    def _receive_file(self, lifetime: float | None) -> Upload:
        prefix = bytearray()
        while len(prefix) < LENGTH_BYTES or len(prefix) < get_header_size(prefix):
            if not (block := (yield)):
                raise make_format_error("it ends within its header")
            prefix += block
        header = bytes(prefix[: get_header_size(prefix)])
        size = get_file_size(header)
        self.check_upload_size(size)
        validate_header(header, size)
        with self.create(size, lifetime) as writer:
            block = bytes(prefix)
            while block and writer.byte_count + len(block) <= size:
                writer.write(block)
                block = yield
            if block or writer.byte_count < size:
                raise make_format_error(
                    f"it does not have the {size:,} bytes that its header lists"
                )
        return writer.artifact_id

    def find_info(self, artifact_id: str) -> ArtifactInfo | None:
        try:
            size, written = self.blobs.stat(self._get_path(artifact_id))
        except FileNotFoundError:
            return None
        return ArtifactInfo(id=artifact_id, owner=self.owner, stored_bytes=size, written=written)

    def list_infos(self) -> list[ArtifactInfo]:
        """Newest first."""
        infos = map(self.find_info, self._list_ids())
        return sorted(filter(None, infos), key=lambda info: info.written, reverse=True)

    def read_lens_info(self, artifact_id: str) -> LensInfo:
        with self.open_existing(artifact_id) as file:
            return LensInfo.from_header(read_header(file), "lens")

    def list_lenses(self) -> list[ListedLens]:
        """The owner's, newest first."""
        return list_lenses_among(self.blobs, ((self.owner, id) for id in self._list_ids()))

    def delete(self, artifact_id: str) -> None:
        if not self.find_info(artifact_id):
            raise make_artifact_not_found_error(artifact_id)
        self.blobs.remove(self._get_path(artifact_id))

    def _list_ids(self) -> list[str]:
        return [name.removesuffix(_SUFFIX) for name in self.blobs.list_names(self.directory)]

    def _get_path(self, artifact_id: str) -> str:
        if not _ID_PATTERN.fullmatch(artifact_id):
            raise FileNotFoundError(artifact_id)
        return f"{self.directory}/{artifact_id}{_SUFFIX}"


def list_lenses_among(blobs: BlobStore, artifacts: Iterable[tuple[str, str]]) -> list[ListedLens]:
    """Newest first. `artifacts` has (owner, artifact id) pairs."""
    lenses = []
    for owner, artifact_id in artifacts:
        files = ArtifactFiles(blobs, owner)
        with suppress(StereotaxError):  # it is not a lens, or has just been deleted
            info = files.read_lens_info(artifact_id)
            if file_info := files.find_info(artifact_id):
                written = file_info.written
                lenses.append(
                    ListedLens(artifact=artifact_id, owner=owner, written=written, info=info)
                )
    return sorted(lenses, key=lambda lens: lens.written, reverse=True)
