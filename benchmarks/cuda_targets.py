"""The targets on CUDA in bfloat16, as speedups over the hand-batched hooks."""

LENS_FIT_TARGET = 2
MAX_SERVICE_OVERHEAD = 0.15
"""Relative to the time of `sx.local()`."""

_TARGETS_BY_SWEEP = {
    "steer": 6,
    "knockout": 6,
    "patch": 4,
    "prefix": 4,
    "compose": 3,
    "heads": 2,
    "lens": 1.5,
}
_TARGETS_BY_SIZE = {("steer", 480): 1, ("generate", 64): 5, ("generate", 1024): 2}


def get_sweep_target(name, cell_count):
    """None if there is no target for that size."""
    return _TARGETS_BY_SIZE.get((name, cell_count), _TARGETS_BY_SWEEP.get(name))


def has_targets(device, dtype):
    return device.startswith("cuda") and dtype == "bfloat16"


def describe_target(target, speedup, device, dtype):
    """The target, and where it applies whether it is met. `speedup` is None after a failure."""
    if target is None:
        return ""
    if speedup is None or not has_targets(device, dtype):
        return f"{target}x"
    return f"{target}x, {'met' if speedup >= target else 'MISSED'}"
