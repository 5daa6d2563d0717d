"""Attributes a run's time to matrix products, attention and other kernels."""

import re
from collections import Counter
from typing import NamedTuple

from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from benchmarks.report import time_call

CATEGORIES = ("Products", "Attention", "Other kernels")
_PATTERNS = (
    # Inductor names a fused kernel after its source operators, which may include `mm` or `attend`.
    ("^triton_(?!tem_)", "Other kernels"),
    ("attend|attention|flash|fmha|sdpa", "Attention"),
    ("gemm|gemv|nvjet|cublas|cutlass|xmma|splitk|^triton_tem_", "Products"),
    ("^(aten::(mm|addmm|bmm)|mkldnn::_linear_pointwise)$", "Products"),
)


class Profile(NamedTuple):
    wall_seconds: float
    kernel_seconds: Counter
    """By name: of the device's kernels and copies on CUDA, of ATen's operators on a CPU."""

    def get_category_seconds(self):
        """For each of `CATEGORIES`, and then the remainder of `wall_seconds`.

        On CUDA the remainder is the device's idle time. On a CPU it includes compiled kernels.
        """
        totals = dict.fromkeys(CATEGORIES, 0.0)
        for name, seconds in self.kernel_seconds.items():
            totals[classify_kernel(name)] += seconds
        return [*totals.values(), self.wall_seconds - sum(totals.values())]


def classify_kernel(name):
    matches = (category for pattern, category in _PATTERNS if re.search(pattern, name.lower()))
    return next(matches, "Other kernels")


def profile_run(function, device):
    """Profile one call of `function`, which must wait for its device work."""
    is_cuda, kernel_seconds = device.startswith("cuda"), Counter()
    with profile(activities=[ProfilerActivity.CUDA if is_cuda else ProfilerActivity.CPU]) as result:
        wall_seconds, _ = time_call(function)
    if is_cuda:
        # The device's own records, since no operator launches Triton kernels or graph replays.
        for event in result.profiler.kineto_results.events():
            if event.device_type() == DeviceType.CUDA and not event.is_user_annotation():
                kernel_seconds[event.name()] += event.duration_ns() / 1e9
        if not kernel_seconds:
            raise RuntimeError(f"the profiler recorded no kernel on {device}")
    else:
        for event in result.key_averages():
            if event.key.startswith(("aten::", "mkldnn::")):
                kernel_seconds[event.key] += event.self_cpu_time_total / 1e6
    return Profile(wall_seconds, kernel_seconds)
