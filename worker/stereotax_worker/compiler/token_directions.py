"""The directions of tokens under lenses. Each layer's matrix is applied once, to all its tokens."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from stereotax_worker.compiler.algebra import LazyVector
from stereotax_worker.engine.language_model import LanguageModel
from stereotax_worker.models.lens import Lens
from stereotax_worker.tensor_ops.intern_table import InternTable
from stereotax_worker.tensor_ops.ragged import Array
from stereotax_worker.tensor_ops.resumable import Resumable
from stereotax_worker.tensor_ops.transfer import download, get_widest_float, upload


class _LensLayer(NamedTuple):
    lens: Lens
    layer: int
    gain: bool


class TokenDirections:
    def __init__(self, model: LanguageModel) -> None:
        self._device = model.adapter.device
        self._token_ids: defaultdict[_LensLayer, InternTable[int]] = defaultdict(InternTable)
        self._directions: dict[_LensLayer, Array] = {}
        """[tokens, width]"""

    def request(self, lens: Lens, token_id: int, gain: bool, layers: tuple[int, ...]) -> LazyVector:
        """The result may be called after `compute`."""
        # The logit lens, which has no `info`, is the same at every layer.
        keys = [_LensLayer(lens, layer if lens.info else 0, gain) for layer in layers]
        rows = [(key, self._token_ids[key].intern(token_id)) for key in keys]
        return lambda: np.array([self._directions[key][row] for key, row in rows])[:, None]

    def compute(self) -> Resumable[None]:
        dtype = get_widest_float(self._device)
        for key, token_ids in self._token_ids.items():
            yield None
            logit_ids = upload(key.lens.to_logit_indices(np.array(token_ids)), self._device)
            directions = key.lens.get_directions(logit_ids, key.layer, key.gain, dtype)
            (self._directions[key],) = yield from download(directions)
