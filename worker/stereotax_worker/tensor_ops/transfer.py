"""Copies between NumPy and the model's device."""

import numpy as np
import torch
from torch import Tensor

from stereotax_worker.tensor_ops.ragged import Array
from stereotax_worker.tensor_ops.resumable import Resumable


def upload(array: Array, device: torch.device) -> Tensor:
    """Copy `array` to `device` without waiting for it. Signed integers become int64 indices."""
    dtype = np.dtype(np.int64) if array.dtype.kind == "i" else array.dtype
    if device.type != "cuda":
        return torch.from_numpy(np.require(array, dtype, ["C", "A", "W"])).to(device)
    pinned = torch.empty(array.shape, dtype=getattr(torch, dtype.name), pin_memory=True)
    np.copyto(pinned.numpy(), array)
    return pinned.to(device, non_blocking=True)


def download(*tensors: Tensor) -> Resumable[list[Array]]:
    """Copy `tensors` to the host. On CUDA, other tasks may run until the copies have arrived."""
    copies = [tensor.to("cpu", non_blocking=tensor.is_cuda) for tensor in tensors]
    if tensors and tensors[0].is_cuda:
        event = torch.cuda.current_stream(tensors[0].device).record_event()
        yield event
        event.synchronize()
    return [copy.numpy() for copy in copies]


def to_numpy(tensor: Tensor) -> Array:
    """Copy `tensor` to the host, blocking until the device has computed it."""
    return tensor.cpu().numpy()


def get_widest_float(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64
