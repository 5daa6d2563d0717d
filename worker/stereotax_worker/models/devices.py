"""Selects a device and a dtype, and describes the device's nominal performance."""

import os
from dataclasses import dataclass

import torch

from stereotax_schemas.errors import InvalidSpec

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


@dataclass(frozen=True)
class DeviceProfile:
    """Nominal figures. Batches follow these and not timings, so that a rerun repeats its bits."""

    flops: float
    """Per second."""
    overhead_rows: int
    """A forward pass takes as long as this many tokens, however few it has."""
    scratch_bytes: int
    """The size of a temporary tensor, such as a block of logits, at which the device works best."""
    batch_rows: int = 0
    """The packed tokens in a full batch. If 0, it follows from `scratch_bytes`."""


def select_device(name: str) -> torch.device:
    """The fastest available device, if `name` is empty."""
    counts = {
        "cuda": torch.cuda.device_count(),
        "mps": int(torch.backends.mps.is_available()),
        "cpu": os.cpu_count() or 1,
    }
    name = name or next(kind for kind, count in counts.items() if count)
    kind, _, index = name.partition(":")
    if not (index or "0").isdecimal() or int(index or 0) >= counts.get(kind, 0):
        available = [f"cuda:{i}" for i in range(counts["cuda"])] + ["mps"] * counts["mps"]
        raise InvalidSpec(
            f'device: "{name}" is not available; choose from {", ".join([*available, "cpu"])}'
        )
    if kind == "cuda":
        check_cuda_driver()
    return torch.device(kind, int(index or 0)) if index or kind == "cuda" else torch.device(kind)


def check_cuda_driver() -> None:
    """`device_count` also counts cards that torch cannot use."""
    try:
        torch.cuda.init()  # type: ignore[no-untyped-call]
    except RuntimeError as error:
        raise InvalidSpec(
            f"device: torch {torch.__version__}, built for CUDA {torch.version.cuda}, cannot use "
            f"the GPU ({str(error).partition('. ')[0]}); update the NVIDIA driver (CUDA 13 needs "
            '580 or later), install a torch for an older CUDA, or choose the device "cpu"'
        ) from None


def select_dtype(name: str | None, device: torch.device) -> torch.dtype | str:
    """A dtype, or "auto" for the checkpoint's own."""
    if name is None:
        return torch.float32 if device.type == "cpu" else "auto"
    if name not in DTYPES:
        raise InvalidSpec(f'dtype: "{name}" is not supported; choose from {", ".join(DTYPES)}')
    return DTYPES[name]


def get_device_profile(device: torch.device, dtype: torch.dtype) -> DeviceProfile:
    if device.type == "cuda":
        flops = 3e13 if dtype == torch.float32 else 2e14
        # Batches are no larger than they must be, so that the host's work overlaps the device's.
        return DeviceProfile(flops, overhead_rows=1024, scratch_bytes=2**30, batch_rows=2**14)
    if device.type == "mps":
        return DeviceProfile(3e12, overhead_rows=128, scratch_bytes=2**28)
    # Past 32 MiB, glibc maps every allocation anew, with a page fault for each page.
    flops = 2e11 * min(torch.get_num_threads(), 8)
    return DeviceProfile(flops, overhead_rows=32, scratch_bytes=24 * 2**20)


def get_default_budget(device: torch.device, weight_bytes: int) -> int:
    """Half of the memory that the weights leave, up to a limit for each kind of device."""
    if device.type == "cuda":
        total, limit = torch.cuda.get_device_properties(device).total_memory, 24 * 2**30
    elif device.type == "mps":
        total, limit = torch.mps.recommended_max_memory(), 4 * 2**30
    else:
        total, limit = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), 2 * 2**30
    return max(min((total - weight_bytes) // 2, limit), 2**28)


def is_out_of_memory(error: BaseException) -> bool:
    """CUDA has an error class for it; the CPU and MPS allocators have only a message."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    messages = ("can't allocate memory", "MPS backend out of memory")
    return isinstance(error, RuntimeError) and any(text in str(error) for text in messages)


def list_accelerators() -> list[str]:
    """Such as `["cuda:0 (NVIDIA H100, 80 GiB)"]`."""
    descriptions = []
    if torch.cuda.device_count():
        check_cuda_driver()
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        descriptions.append(f"cuda:{index} ({gpu.name}, {gpu.total_memory / 2**30:.0f} GiB)")
    if torch.backends.mps.is_available():
        descriptions.append("mps")
    return descriptions
