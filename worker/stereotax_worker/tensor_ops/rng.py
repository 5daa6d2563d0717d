"""Random numbers that depend on their purpose, never on the batch or the order of work."""

import hashlib

import numpy as np
import torch
from torch import Tensor

from stereotax_worker.tensor_ops.ragged import Array

_SPLITMIX_INCREMENT = 0x9E3779B97F4A7C15
_SPLITMIX_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))


def derive_key(*purpose: int | str) -> int:
    """A 63-bit seed that identifies one random draw."""
    digest = hashlib.blake2b(repr(purpose).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1


def create_generator(*purpose: int | str) -> np.random.Generator:
    return np.random.Generator(np.random.PCG64(derive_key(*purpose)))


def hash_integers(values: Array) -> Array:
    """One SplitMix64 step, to uint64: nearby `values` give unrelated hashes."""
    hashes: Array = values.astype(np.uint64)
    hashes += np.uint64(_SPLITMIX_INCREMENT)
    for shift, factor in _SPLITMIX_ROUNDS:
        hashes ^= hashes >> np.uint64(shift)
        hashes *= np.uint64(factor)
    hashes ^= hashes >> np.uint64(31)
    return hashes


def create_counters(size: int, device: torch.device) -> Tensor:
    """The first `size` offsets of a SplitMix64 stream, as wrapping int64."""
    return torch.arange(size, device=device) * (_SPLITMIX_INCREMENT - 2**64)


def draw_gumbel(keys: Tensor, counters: Tensor) -> Tensor:
    """Gumbel noise [keys, counters], from integer arithmetic that is the same on every device."""
    bits = keys[:, None] + counters
    for shift, factor in _SPLITMIX_ROUNDS:
        bits ^= (bits >> shift).bitwise_and_(2 ** (64 - shift) - 1)  # a logical shift
        bits *= factor - 2**64
    uniform = (bits >> 24).bitwise_and_(2**40 - 1).float().add_(0.5).mul_(2.0**-40)
    return uniform.clamp_(max=1 - 2.0**-24).neg_().log1p_().neg_().log_().neg_()
