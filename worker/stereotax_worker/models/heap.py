"""Makes glibc keep freed memory, so that each layer does not page-fault on fresh allocations."""

import ctypes
import platform

_MALLOPT_PARAMETERS = {"TRIM_THRESHOLD": -1, "TOP_PAD": -2, "MMAP_THRESHOLD": -3}
MALLOC_SETTINGS = {
    "MMAP_THRESHOLD": 32 * 2**20,  # glibc's maximum
    "TRIM_THRESHOLD": 512 * 2**20,
    "TOP_PAD": 64 * 2**20,  # the setting that applies to the arenas of other threads
}


def keep_freed_memory() -> None:
    """Apply `MALLOC_SETTINGS` to the whole process. Does nothing with another C library."""
    if platform.libc_ver()[0] == "glibc":
        for name, byte_count in MALLOC_SETTINGS.items():
            ctypes.CDLL(None).mallopt(_MALLOPT_PARAMETERS[name], byte_count)
