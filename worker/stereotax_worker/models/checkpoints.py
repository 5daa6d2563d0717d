"""Finds a checkpoint by name or path, and identifies the exact files that are loaded."""

import hashlib
import json
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub.errors import GatedRepoError
from transformers.utils import cached_file

from stereotax_schemas.errors import InvalidSpec

_HASHED_SUFFIXES = (".safetensors", ".bin", ".json", ".jinja", ".model")
_MODEL_JSON = re.compile(
    r"((generation|tokenizer|(pre)?processor|sentence_\w+|router|asym)_)?config"
    r"|config_sentence_transformers|modules|tokenizer[.\d]*"
    r"|special_tokens_map|added_tokens|vocab|tekken|chat_template|.*\.index"
)
"""The stems of the JSON files that a model is loaded from."""
_TRAINER_BINARIES = ("training_args", "optimizer", "scheduler")
_VOCABULARY_FILES = ("vocab.txt", "merges.txt")
_ADAPTER_CONFIG = "adapter_config.json"

FileStats = dict[Path, tuple[int, ...]]


class Revision(NamedTuple):
    current: str
    format_1: str
    """As in stored jobs and lenses of format 1, whose hash also covers unrelated files."""


@dataclass(frozen=True)
class Checkpoint:
    source: str
    """The first argument of `from_pretrained`: a hub name or a directory."""
    commit: str | None
    model_type: str | None
    file_stats: FileStats
    """Of a directory's files, before any of them was read."""

    @property
    def load_options(self) -> dict[str, Any]:
        """The other arguments of `from_pretrained`."""
        return {"revision": self.commit, "trust_remote_code": False}

    def find_file(self, name: str) -> Path | None:
        return _find_file(self.source, name, self.commit)

    def has_changed(self) -> bool:
        """Whether the directory has other files than when it was found. A deleted one has not."""
        return not self.commit and _read_file_stats(self.source) not in ({}, self.file_stats)

    def compute_revision(self, nested: bool = False) -> Revision:
        """The hub commit, or a hash of a directory's weights, configuration and tokenizer.

        `nested` includes the subdirectories in which a sentence encoder keeps its modules.
        """
        if self.commit:
            return Revision(self.commit, self.commit)
        files = sorted(
            file
            for file in _list_files(self.source, nested)
            if file.suffix in _HASHED_SUFFIXES or (nested and file.name == "vocab.txt")
        )
        with ThreadPoolExecutor() as pool:
            digests = list(pool.map(_hash_file, files))
        model_digests = compress(digests, map(_is_model_file, files))
        return Revision(_combine_digests(model_digests), _combine_digests(digests))


def find_checkpoints(name: str) -> list[Checkpoint]:
    """Return one checkpoint, or two for `ENCODER+DECODER`."""
    is_pair = name.count("+") == 1 and not Path(name).expanduser().is_dir()
    return [find_checkpoint(each) for each in (name.split("+") if is_pair else [name])]


def find_checkpoint(name: str) -> Checkpoint:
    """`name` is a directory, a hub name, or a hub name with `@revision`."""
    directory = Path(name).expanduser()
    source, _, revision = (str(directory), "", "") if directory.is_dir() else name.partition("@")
    file_stats = _read_file_stats(source)
    try:
        config_file = cached_file(source, "config.json", revision=revision or None)
        if config_file is None:
            raise FileNotFoundError("it has none")
        config = json.loads(Path(config_file).read_bytes())
        if not isinstance(config, dict):
            raise ValueError("its config.json is not a JSON object")
    except (OSError, ValueError) as error:
        check_repository_access(error, name)
        _check_no_adapter(source, revision or None, name)
        raise InvalidSpec(
            f'model: cannot load "{name}"; give a Hugging Face name or a directory that has a '
            f"config.json ({str(error).splitlines()[0]})"
        ) from None
    # The hub's cache keeps each snapshot in a directory named for its commit.
    commit = None if directory.is_dir() else Path(config_file).parent.name
    _check_no_adapter(source, commit, name)
    _check_not_quantised(config, name)
    return Checkpoint(source, commit, config.get("model_type"), file_stats)


def check_repository_access(error: Exception, name: str) -> None:
    """Raises `InvalidSpec` if `error`, from transformers, is due to a gated repository."""
    if isinstance(error.__cause__, GatedRepoError):
        raise InvalidSpec(
            f"model: {name} is a gated repository; request access on its Hugging Face page, then "
            "set HF_TOKEN or run `hf auth login` on the machine that loads it"
        ) from None


def _check_no_adapter(source: str, revision: str | None, name: str) -> None:
    """transformers applies an adapter only if peft is importable, so the model is ambiguous."""
    if _find_file(source, _ADAPTER_CONFIG, revision):
        raise InvalidSpec(
            f"model: {name} has a PEFT adapter ({_ADAPTER_CONFIG}), which is not supported; merge "
            "it with peft's merge_and_unload() and save the model and tokenizer to a new "
            "directory, or name the base model to run without the adapter"
        )


def _check_not_quantised(config: dict[str, Any], name: str) -> None:
    for section in (config, config.get("text_config") or {}):
        if settings := section.get("quantization_config") or section.get("quantization"):
            method = settings.get("quant_method") if isinstance(settings, dict) else None
            raise InvalidSpec(
                f"model: {name} is quantised ({method or 'see its config.json'}), which is not "
                "supported; use a checkpoint in float32, bfloat16 or float16"
            )


def _find_file(source: str, name: str, revision: str | None) -> Path | None:
    try:
        path = cached_file(source, name, revision=revision)
    except (OSError, ValueError):
        return None
    return Path(path) if path else None


def _list_files(directory: str, nested: bool) -> list[Path]:
    patterns = ("*", "[0-9]*_*/*") if nested else ("*",)
    return [file for pattern in patterns for file in Path(directory).glob(pattern)]


def _read_file_stats(directory: str) -> FileStats:
    file_stats: FileStats = {}
    for file in _list_files(directory, nested=True):
        if _is_model_file(file) or file.name == _ADAPTER_CONFIG:
            with suppress(FileNotFoundError):
                stat = file.stat()  # a copy can preserve the mtime, but not the ctime
                file_stats[file] = stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
    return file_stats


def _is_model_file(file: Path) -> bool:
    if file.suffix == ".json":
        return bool(_MODEL_JSON.fullmatch(file.stem))
    is_candidate = file.suffix in _HASHED_SUFFIXES or file.name in _VOCABULARY_FILES
    return is_candidate and file.stem not in _TRAINER_BINARIES


def _combine_digests(digests: Iterable[bytes]) -> str:
    return "sha256:" + hashlib.sha256(b"".join(digests)).hexdigest()


def _hash_file(file: Path) -> bytes:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").digest()
