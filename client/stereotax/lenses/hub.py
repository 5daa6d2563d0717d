"""Downloading a model's lens from a repository on the Hugging Face hub."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from huggingface_hub import HfApi
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, RemoteEntryNotFoundError

from stereotax.lenses.tuned import CONFIG_FILE, PARAMETERS_FILE
from stereotax_schemas.errors import InvalidSpec, Unavailable, suggest_name

_TUNED_LENS_SPACE = "AlignmentResearch/tuned-lens"
_PUBLISHED_INFIX = "_jacobian_lens"
_CLIENT_ERROR_CODES = (401, 403, 404)


def download_lens(
    source: str, model: str, filename: str | None, revision: str | None
) -> tuple[Path, str]:
    """Return the lens file's path in the hub's cache, and its filename in the repository."""
    repository = source.removeprefix("spaces/")
    is_space = repository != source or repository.lower() == _TUNED_LENS_SPACE.lower()
    repo_type = "space" if is_space else None
    hub = HfApi()

    def download_file(file: str) -> Path:
        with _translate_hub_errors(source, file):
            path = hub.hf_hub_download(repository, file, repo_type=repo_type, revision=revision)
        return Path(path)

    if filename is None:
        with _translate_hub_errors(source):
            files = hub.list_repo_files(repository, repo_type=repo_type, revision=revision)
        filename = _find_lens_file(model, files, source)
    if PurePosixPath(filename).name == PARAMETERS_FILE:
        download_file(filename.removesuffix(PARAMETERS_FILE) + CONFIG_FILE)
    return download_file(filename), filename


@contextmanager
def _translate_hub_errors(source: str, file: str = "") -> Iterator[None]:
    try:
        yield
    except HFValidationError:
        raise InvalidSpec(
            f"{source}: no such file or directory, and not a valid repository name"
        ) from None
    except RemoteEntryNotFoundError:
        raise InvalidSpec(
            f'filename: {source} has no "{file}"; check the filename and the revision'
        ) from None
    except Exception as error:  # the hub's HTTP library, and so its errors, vary by release
        status_code = error.response.status_code if isinstance(error, HfHubHTTPError) else None
        reason = " ".join(str(error).split())[:300]
        raise (InvalidSpec if status_code in _CLIENT_ERROR_CODES else Unavailable)(
            f"{source}: no such file or directory, and the request to the hub failed ({reason})"
        ) from None


def _find_lens_file(model: str, files: list[str], source: str) -> str:
    """The one file that is named for `model`, or else the only lens, if it names no model."""
    model_name = PurePosixPath(model.partition("@")[0]).name
    lenses = {f: _parse_model_name(f) for f in files if f.endswith((".pt", ".safetensors"))}
    matches = [file for file, name in lenses.items() if name.lower() == model_name.lower()]
    matches = matches or [file for file, name in lenses.items() if not name and len(lenses) == 1]
    if len(matches) > 1:
        raise InvalidSpec(
            f"filename: {source} has several lenses of {model_name}; give one of {matches}"
        )
    if not matches:
        candidates = sorted({name or file for file, name in lenses.items()})
        raise InvalidSpec(
            f'filename: {source} has no lens named for "{model_name}"; give its filename, and its '
            f"revision unless that is main. Of its lenses: {suggest_name(model_name, candidates)}"
        )
    return matches[0]


def _parse_model_name(file: str) -> str:
    """From `…/MODEL_jacobian_lens….pt` or `…/MODEL/params.pt`; otherwise empty."""
    path = PurePosixPath(file)
    if path.name == PARAMETERS_FILE:
        return path.parent.name
    return path.name.partition(_PUBLISHED_INFIX)[0] if _PUBLISHED_INFIX in path.name else ""
