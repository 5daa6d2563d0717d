"""A lens on the model's device: how it transports a state, and each token's direction."""

import numpy as np
import torch
from torch import Tensor

from stereotax_schemas.errors import InvalidSpec
from stereotax_schemas.records.lenses import PERMUTATION_KEY, LensInfo, get_bias_key, get_matrix_key
from stereotax_schemas.tensor_files import TensorFile
from stereotax_worker.models.adapter import ModelAdapter
from stereotax_worker.tensor_ops.ragged import Array, split_evenly
from stereotax_worker.tensor_ops.resumable import Resumable
from stereotax_worker.tensor_ops.tensor_files import read_tensor
from stereotax_worker.tensor_ops.transfer import upload


class Lens:
    """Without `info` and `file` it is the logit lens. A layer without a matrix has the identity."""

    def __init__(
        self,
        adapter: ModelAdapter,
        info: LensInfo | None = None,
        file: TensorFile | None = None,
        path: str = "",
    ) -> None:
        """Tensors are read one by one, since each read holds the GIL and so delays heartbeats."""
        self._adapter, self.info = adapter, info
        self._logit_indices = self._token_ids = np.arange(adapter.vocab_size)
        if file and PERMUTATION_KEY in file:
            self._logit_indices = read_tensor(file, PERMUTATION_KEY, path).long().numpy()
            if not np.array_equal(np.sort(self._logit_indices), self._token_ids):
                raise InvalidSpec(
                    f"{path}: the lens does not permute the model's {adapter.vocab_size} tokens; "
                    "make the control again for this model"
                )
            self._token_ids = np.argsort(self._logit_indices)
        layers = self.info.layers if self.info else ()
        keys = [get_key(layer) for layer in layers for get_key in (get_matrix_key, get_bias_key)]
        self._tensors = {
            key: read_tensor(file, key, path).to(adapter.device).float()
            for key in keys
            if file and key in file
        }
        if not all(tensor.isfinite().all() for tensor in self._tensors.values()):
            raise InvalidSpec(f"{path}: the lens holds NaN or infinity; fit it again")
        self.byte_count = sum(tensor.nbytes for tensor in self._tensors.values())
        self._direction_norms: dict[int | None, Tensor] = {}

    def check_layers(self, layers: tuple[int, ...], path: str) -> None:
        """The last block's output is the target, so a fitted lens is the identity there."""
        if self.info is None:
            return
        missing = set(layers).difference(self.info.layers)
        if self.info.control != "random":
            missing.discard(self._adapter.layer_count - 1)
        if missing:
            raise InvalidSpec(
                f"{path}: the lens is not fitted at layer {min(missing)}, only at "
                f"{list(self.info.layers)}; choose among those, or name a band"
            )

    def to_logit_indices(self, token_ids: Array) -> Array:
        """The rows of the unembedding that score these tokens. A control lens permutes them."""
        return self._logit_indices[token_ids]

    def to_token_ids(self, logit_indices: Array) -> Array:
        return self._token_ids[logit_indices]

    def transport(self, states: Tensor, layer: int, bias: bool = True) -> Tensor:
        """J·h for each row of `states`, in float32."""
        matrix = self._tensors.get(get_matrix_key(layer))
        if matrix is None:
            return states.float()
        offset = self._tensors.get(get_bias_key(layer)) if bias else None
        return torch.nn.functional.linear(states.float(), matrix, offset)

    def transport_redrawn(self, states: Tensor, layer: int, draw: int) -> Tensor:
        """As `transport` with P·J·Q, for random signed permutations P and Q seeded by `draw`.

        A random control's singular vectors are uniform, so P·J·Q has the distribution of J.
        """
        assert self.info
        rng = np.random.default_rng([self.info.seed or 0, layer, draw])
        shape = 2, states.shape[1]
        orders = upload(rng.permuted(np.indices(shape)[1], axis=1), states.device)
        signs = upload(rng.choice([-1, 1], shape), states.device)
        transported = self.transport(states[:, orders[0]] * signs[0], layer, bias=False)
        return transported[:, orders[1]] * signs[1] + self._tensors.get(get_bias_key(layer), 0)

    def get_directions(
        self,
        logit_indices: Tensor | slice,
        layer: int,
        gain: bool = True,
        dtype: torch.dtype = torch.float32,
    ) -> Tensor:
        """Jᵀ(g⊙W[t]) for these rows t of the unembedding, [rows, width]."""
        rows = self._adapter.unembedding[logit_indices].to(dtype)
        rows = rows * self._adapter.gain.to(dtype) if gain else rows
        matrix = self._tensors.get(get_matrix_key(layer))
        return rows if matrix is None else rows @ matrix.to(dtype)

    def compute_direction_norms(self, layer: int, block_rows: int) -> Resumable[Tensor]:
        """The norm of every direction, [vocab_size]. It is cached."""
        key = layer if get_matrix_key(layer) in self._tensors else None
        if key not in self._direction_norms:
            norms = []
            for block in split_evenly(self._adapter.vocab_size, block_rows):
                yield None
                norms.append(self.get_directions(block, layer).norm(dim=1))
            self._direction_norms[key] = torch.cat(norms)
        return self._direction_norms[key]
