"""Pauses the garbage collector while many long-lived objects are allocated."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def pause_gc() -> Iterator[None]:
    """Allocating many objects triggers repeated scans of the whole heap, which free nothing.

    Only the call that disabled the collector enables it, so threads cannot leave it disabled.
    """
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
