"""What a worker publishes about its model, and the resolution of layer and head indices."""

from collections.abc import Iterable, Sequence
from typing import Literal, Protocol

from pydantic import BaseModel, ConfigDict, Field

from stereotax_schemas.errors import InvalidSpec
from stereotax_schemas.specs.selectors import HEAD_SITES, Layers, Range, Site

BANDS = {"all": (0, 100), "early": (0, 33), "workspace": (38, 92), "late": (92, 100)}
"""Inclusive ranges of depth, which is 100 · layer / (layers − 1)."""

ModelKind = Literal["language", "encoder", "autoencoder"]
MODEL_KINDS: dict[ModelKind, str] = {
    "language": "a language model",
    "encoder": "a sentence encoder",
    "autoencoder": "a sentence autoencoder",
}

CompileOption = Literal["auto"] | bool
"""Whether to run compiled code. `auto` does on CUDA."""


class PinnedModel(Protocol):
    """The properties besides its name that determine a model's outputs."""

    @property
    def revision(self) -> str: ...

    @property
    def dtype(self) -> str: ...


class ModelInfo(BaseModel):
    """A loaded model's identity and shape."""

    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True)

    name: str
    kind: ModelKind = "language"
    """The other two are sentence models: their shape is the encoder's, `width` the embedding's."""
    family: str
    revision: str
    """The hub commit, or a hash of a directory's files. An autoencoder has two, joined by `+`."""
    former_revision: str | None = Field(default=None, repr=False)
    """The revision under which jobs and lenses of format 1 know these files."""
    dtype: str
    device: str
    kernels: str
    """The matrix multiplication backend: `torch`, or `onednn` on pre-packed weights."""
    compiled: tuple[str, ...] = ()
    """The accelerated paths that passed the load-time check and run, such as `blocks`."""
    compile_fallbacks: dict[str, str] = {}
    """For each path that was requested but runs eagerly, the reason."""
    n_layers: int
    width: int
    n_heads: int
    n_kv_heads: int
    head_dim: int
    n_neurons: int | None
    """Per layer; none where the MLP is a mixture of experts."""
    missing_sites: tuple[Site, ...] = ()
    """The sites that the model lacks, or that failed the load-time check."""
    vocab_size: int
    context: int
    """The most tokens that a prompt and its continuation may have together."""
    chat: bool
    """Whether it has a chat template."""
    splits_at_spaces: bool = Field(default=False, repr=False)
    """Whether no token holds a later word's start, so that a text has a token for each word."""
    centred: bool = False
    """Whether its final norm subtracts the mean, as LayerNorm does and RMSNorm does not."""
    versions: dict[str, str]
    """The versions of the libraries that compute its results."""

    @property
    def pinned_name(self) -> str:
        """The name with its revision, or with that of each half."""
        if self.kind != "autoencoder":
            return f"{self.name}@{self.revision}"
        return "+".join(map("{}@{}".format, self.name.split("+"), self.revision.split("+")))

    def matches(self, pinned: PinnedModel) -> bool:
        return self.has_revision(pinned.revision) and self.dtype == pinned.dtype

    def has_revision(self, revision: str | None) -> bool:
        return revision is not None and revision in (self.revision, self.former_revision)

    def describe_execution(self) -> str:
        """Such as `on cuda:0 in bfloat16, with compiled blocks, logits`."""
        paths = f"compiled {', '.join(self.compiled)}" if self.compiled else "nothing compiled"
        return f"on {self.device} in {self.dtype}, with {paths}"

    def describe_fallbacks(self) -> list[str]:
        return [f"{path} runs eagerly: {reason}" for path, reason in self.compile_fallbacks.items()]

    def get_head_count(self, site: Site) -> int:
        return self.n_kv_heads if site in ("k", "v") else self.n_heads

    def get_site_width(self, site: Site, path: str = "site") -> int:
        if site in self.missing_sites and site != "neurons":
            raise InvalidSpec(
                f'{path}: {self.name} has no site "{site}", since no module of its blocks has '
                'exactly that tensor; use "attn_out"'
            )
        if site in HEAD_SITES:
            return self.get_head_count(site) * self.head_dim
        if site != "neurons":
            return self.width
        if self.n_neurons is None:
            raise InvalidSpec(
                f'{path}: the {self.family} family has no site "neurons", since its MLP is a '
                'mixture of experts or differs by layer; use "mlp_out"'
            )
        return self.n_neurons

    def resolve_layer(self, index: int, path: str) -> int:
        if not -self.n_layers <= index < self.n_layers:
            raise InvalidSpec(
                f"{path}: layer {index} is outside the model's {self.n_layers} layers; "
                f"use 0 to {self.n_layers - 1}, or -1 for the last"
            )
        return index % self.n_layers

    def resolve_layers(
        self, layers: Layers | None, path: str, site: Site = "resid"
    ) -> tuple[int, ...]:
        """The selected layers, ascending and each once."""
        if layers is None or (site == "embed" and layers == "all"):
            return (0,)
        selected: Sequence[int]
        if isinstance(layers, int):
            selected = [self.resolve_layer(layers, path)]
        elif isinstance(layers, list):
            selected = sorted({self.resolve_layer(index, path) for index in layers})
        elif isinstance(layers, Range):
            selected = resolve_range(
                layers, self.n_layers, path, f"the model's {self.n_layers} layers"
            )
        else:
            (low, high), last_layer = BANDS[layers], self.n_layers - 1
            selected = [
                i for i in range(self.n_layers) if low * last_layer <= 100 * i <= high * last_layer
            ]
            if not selected:
                raise InvalidSpec(
                    f'{path}: a model of {self.n_layers} layers has none in the band "{layers}"; '
                    "list layers by index"
                )
        if site == "embed" and tuple(selected) != (0,):
            raise InvalidSpec(f'{path}: the site "embed" is block 0\'s input; leave layers out')
        return tuple(selected)

    def resolve_heads(
        self, heads: Iterable[int] | None, path: str, site: Site = "heads"
    ) -> tuple[int, ...] | None:
        """The selected heads, ascending and each once."""
        if heads is None:
            return None
        count = self.get_head_count(site)
        noun = "head" if count == self.n_heads else "key-value head"
        return tuple(sorted({check_index(head, count, noun, path) for head in heads}))

    def check_token_ids(self, ids: Sequence[int], path: str) -> None:
        for token_id in (min(ids), max(ids)):
            check_index(token_id, self.vocab_size, "token id", path)

    def check_length(self, token_count: int, path: str, noun: str) -> None:
        if token_count > self.context:
            raise InvalidSpec(
                f"{path}: {noun} takes {token_count} tokens, past the model's context of "
                f"{self.context}; shorten it",
                exceeds_limit=True,
            )


def check_index(index: int, count: int, noun: str, path: str) -> int:
    """Return `index`, or raise `InvalidSpec` unless 0 ≤ `index` < `count`."""
    if not 0 <= index < count:
        raise InvalidSpec(
            f"{path}: {noun} {index} is outside the model's {count} {noun}s; use 0 to {count - 1}"
        )
    return index


def resolve_range(index_range: Range, count: int, path: str, description: str) -> range:
    """As a slice of `range(count)`, but bounds out of range and an empty result are errors."""
    stop = count if index_range.stop is None else index_range.stop
    if not (-count <= index_range.start <= count and -count <= stop <= count):
        raise InvalidSpec(
            f"{path}: start {index_range.start}, stop {stop} reaches outside {description}; "
            f"keep both within ±{count}"
        )
    selected = range(count)[index_range.start : stop]
    if not selected:
        raise InvalidSpec(
            f"{path}: start {index_range.start}, stop {stop} selects none of {description}; stop "
            "is excluded, so put it after start"
        )
    return selected
