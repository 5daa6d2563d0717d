"""`Lab.load_lens`: locate a lens file, validate it and upload it, one tensor at a time."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import safetensors

from stereotax.backends.interface import Backend
from stereotax.io.arrays import open_arrays
from stereotax.io.files import FileContent
from stereotax.io.torch_files import open_torch_file
from stereotax.lenses.lens import Lens
from stereotax.lenses.published import is_published_lens, parse_published_lens
from stereotax.lenses.tuned import CONFIG_FILE, PARAMETERS_FILE, is_tuned_lens, parse_tuned_lens
from stereotax.lenses.validation import validate_weights
from stereotax.lenses.weights import LensWeights
from stereotax_schemas.errors import InvalidSpec
from stereotax_schemas.records.lenses import LensInfo
from stereotax_schemas.records.models import ModelInfo
from stereotax_schemas.tensor_files import read_header

LENS_SUFFIXES = (".pt", ".pth", ".safetensors")


def load_lens(
    backend: Backend,
    source: str | os.PathLike[str],
    model: ModelInfo,
    filename: str | None,
    revision: str | None,
) -> Lens:
    path = Path(source).expanduser()
    if path.exists() or not isinstance(source, str) or path.suffix.lower() in LENS_SUFFIXES:
        if revision or (filename and not path.is_dir()):
            option = "revision" if revision else "filename"
            raise InvalidSpec(
                f"{option}: applies to a repository on the hub, not the path {source}"
            )
        path = path / (filename or PARAMETERS_FILE) if path.is_dir() else path
        label, origin = str(path), path.name
    else:
        from stereotax.lenses.hub import download_lens  # slow to import

        path, filename = download_lens(source, model.name, filename, revision)
        label = origin = f"{source}{f'@{revision}' if revision else ''}/{filename}"
    with _open_lens_file(path, model, label) as weights:
        validate_weights(weights, model, label)
        if weights.info.revision is not None:  # a saved artifact: the same bytes keep its id
            return Lens(backend, backend.upload_artifact(FileContent.from_path(path)), weights.info)
        weights = weights.replace({}, model=model.name, revision=model.revision, source=origin)
        return Lens(backend, backend.upload_artifact(weights.serialize()), weights.info)


@contextmanager
def _open_lens_file(path: Path, model: ModelInfo, label: str) -> Iterator[LensWeights]:
    try:
        file = path.open("rb")
    except OSError as error:
        raise InvalidSpec(f"{label}: cannot read it: {error.strerror}") from None
    with file:
        if path.suffix.lower() == ".safetensors":
            yield _open_safetensors_lens(path, file, label)
        else:
            yield _open_torch_lens(path, model, label)


def _open_safetensors_lens(path: Path, file: IO[bytes], label: str) -> LensWeights:
    try:
        safetensors.safe_open(path, "numpy")  # validates the header against the file's size
    except (safetensors.SafetensorError, OSError) as error:
        raise InvalidSpec(
            f"{label}: truncated, or not a safetensors file ({error}); copy or download it again"
        ) from None
    info = LensInfo.from_header(read_header(file), label)
    file.seek(0)
    return LensWeights(info, open_arrays(file))


def _open_torch_lens(path: Path, model: ModelInfo, label: str) -> LensWeights:
    fields = open_torch_file(path, label)
    if is_published_lens(fields):
        return parse_published_lens(fields, model, label)
    if is_tuned_lens(fields):
        return parse_tuned_lens(fields, path.with_name(CONFIG_FILE), model, label)
    actual = f"the keys {list(fields)[:5]}" if isinstance(fields, dict) else "no dict"
    raise InvalidSpec(
        f'{label}: not a lens; expected "J", a checkpoint\'s "jacobian_sum" or a tuned lens\'s '
        f'"0.weight", and found {actual:.200}'
    )
