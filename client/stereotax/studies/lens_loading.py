"""A study's lens: the caller's, or a default that is fitted once and cached."""

import json
import logging
import os
import re
from hashlib import sha256
from pathlib import Path
from typing import Any

from stereotax.home import create_private_directory
from stereotax.lab import Lab
from stereotax.lenses.lens import Lens
from stereotax.lenses.loading import LENS_SUFFIXES
from stereotax_data.passages import read_reference_passages
from stereotax_schemas.errors import InvalidSpec
from stereotax_schemas.records.models import ModelInfo

LensLike = Lens | str | os.PathLike[str]
"""A `Lens`, an artifact id, or a file path."""

_log = logging.getLogger(__name__)


def check_lens_file(given: LensLike | None) -> None:
    """Reject a missing lens file before the model loads. Its contents are validated later."""
    is_path = isinstance(given, os.PathLike) or str(given).lower().endswith(LENS_SUFFIXES)
    if is_path and not Path(str(given)).expanduser().exists():
        raise InvalidSpec(f"lens: {given}: No such file or directory")


def load_lens(lab: Lab, model: str, given: LensLike) -> tuple[Lens, str]:
    """Return the lens `given`, and a description of its origin."""
    if isinstance(given, Lens):
        return given, "given by the caller"
    if isinstance(given, str) and re.fullmatch("[0-9a-f]{64}", given):
        return lab.lens(given), "given by the caller"
    return lab.load_lens(given, model), f"loaded from {os.fspath(given)}"


def get_or_fit_default_lens(
    lab: Lab, model: str, info: ModelInfo, quick: bool, progress: bool
) -> tuple[Lens, str]:
    """Return the lab's lens from an identical earlier fit, or fit one, with its origin."""
    passage_count, max_tokens = (
        (2, 32) if quick else (16, 48) if info.device == "cpu" else (None, 128)
    )
    texts = list(read_reference_passages()[:passage_count])
    origin = "fitted on built-in, model-written passages"
    # Marker files distinguish the default lens from a user's lens fitted with the same sizes.
    cache_key = json.dumps([info.revision, info.dtype, texts, max_tokens])
    marker_directory = (
        create_private_directory("study-lenses") / sha256(cache_key.encode()).hexdigest()
    )
    marker_directory.mkdir(exist_ok=True)
    for lens in lab.lenses(model):
        # Without a recorded dtype, the accuracy of a fit in 16 bits is unknown.
        is_accurate = lens.info.dtype is not None or info.dtype == "float32"
        if is_accurate and (marker_directory / lens.artifact).exists():
            return lens, origin
    _log.info(
        "fitting a lens on %d passages of %d tokens; it will be reused", len(texts), max_tokens
    )
    lens = lab.fit_lens(model, texts, max_tokens=max_tokens, progress=progress)
    (marker_directory / lens.artifact).touch()
    return lens, origin


def describe_lens(lens: Lens, origin: str) -> dict[str, Any]:
    return {
        "artifact": lens.artifact,
        "origin": origin,
        **lens.info.model_dump(exclude={"format", "text_hashes"}),
    }
