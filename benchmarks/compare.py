"""Times the sweeps through `sx.local()`, against the baselines and their minimum FLOP count.

python -m benchmarks.compare

On a CPU, --compile times a compiled lab beside the eager one.
"""

import argparse
import math
from contextlib import nullcontext
from functools import partial

from benchmarks.baselines.transformer_lens_client import TransformerLensClient
from benchmarks.cuda_targets import describe_target, get_sweep_target
from benchmarks.flop_count import MinimumFlops, measure_matrix_rate
from benchmarks.harness import (
    add_baseline_options,
    create_parser,
    describe_configuration,
    load_causal_lm,
    load_labs,
    prepare_model,
)
from benchmarks.profiling import CATEGORIES, classify_kernel, profile_run
from benchmarks.report import FailureLog, print_header, print_row
from benchmarks.sweep_timer import (
    COMPILED_HOOKS,
    HOOKS,
    LOOP,
    PREFIX_CACHE,
    TOLERANCE,
    TRANSFORMER_LENS,
    SweepTimer,
    run_uncached,
)
from benchmarks.sweeps import SWEEPS, count_cells

BASELINE_TITLES = {
    LOOP: "Per-cell nnsight loop",
    TRANSFORMER_LENS: "TransformerLens",
    HOOKS: "Hand-batched hooks",
    COMPILED_HOOKS: "Hooks with compiled blocks",
    PREFIX_CACHE: "Bespoke cache",
}
OPTIONAL_BASELINES = (LOOP, PREFIX_CACHE, COMPILED_HOOKS)


def parse_sweep(text):
    """NAME[:SCALE] as the name and the scale, which may be None."""
    name, separator, scale = text.partition(":")
    if name not in SWEEPS or (separator and not (scale.isdecimal() and int(scale))):
        raise argparse.ArgumentTypeError(
            f'"{text}" is not NAME[:SCALE], with a positive scale and one of {", ".join(SWEEPS)}'
        )
    return name, int(scale) if separator else None


def parse_arguments(argv=None):
    parser = create_parser(__doc__)
    add_baseline_options(parser)
    parser.add_argument(
        "--sweeps",
        nargs="+",
        type=parse_sweep,
        default=[(name, None) for name in SWEEPS],
        metavar="NAME[:SCALE]",
        help=f"of {', '.join(SWEEPS)}; a scale multiplies the prompts",
    )
    parser.add_argument(
        "--peers",
        dest="baselines",
        nargs="*",
        default=[LOOP, PREFIX_CACHE],
        choices=OPTIONAL_BASELINES,
        help="the baselines to run beside the hand-batched hooks (default: loop bespoke)",
    )
    parser.add_argument(
        "--least-seconds",
        type=float,
        default=0,
        help="enlarge a sweep that has no explicit scale until the hooks take this long",
    )
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--repeat-seconds",
        type=float,
        default=math.inf,
        help="stop repeating an implementation once its timed runs add up to this",
    )
    parser.add_argument("--batch-tokens", type=int, nargs="+", default=[256, 512, 1024, 2048, 4096])
    parser.add_argument(
        "--loop-cells", type=int, default=16, help="time the loop on this many cells; extrapolate"
    )
    parser.add_argument(
        "--transformer-lens-seconds",
        type=float,
        default=10,
        help="time TransformerLens for this long; extrapolate",
    )
    parser.add_argument(
        "--profile",
        action="store_true",
        help="attribute Stereotax's time; on CUDA the profiler may slow all later runs",
    )
    return parser.parse_args(argv)


def compare_sweeps(arguments, model, causal_lm, labs, failures, transformer_lens=None):
    """Print a row for each sweep and lab as soon as it is measured."""
    print(describe_configuration(arguments), flush=True)
    timer = SweepTimer(model, causal_lm, labs, transformer_lens, arguments, failures)
    minimum_flops = MinimumFlops(causal_lm, timer.tokenizer)
    rates = {
        label: measure_matrix_rate(causal_lm, lab.model(model).kernels)
        for label, lab in labs.items()
    }
    print("Matrix rate:", ", ".join(f"{k} {rate / 1e9:,.0f} GFLOP/s" for k, rate in rates.items()))

    selected = {HOOKS, *arguments.baselines, TRANSFORMER_LENS if transformer_lens else HOOKS}
    baselines = [baseline for baseline in BASELINE_TITLES if baseline in selected]
    columns = [
        "Sweep",
        "Cells",
        "Lab",
        "Stereotax",
        *(BASELINE_TITLES[baseline] for baseline in baselines),
    ]
    columns += ["CUDA target", "Difference", "Floor", "Reached"]
    if arguments.profile:
        is_cuda = arguments.device.startswith("cuda")
        columns += [*CATEGORIES, "Device idle" if is_cuda else "Remainder"]
    print_header(*columns, caption="In brackets is Stereotax's speedup over the baseline.")
    profiles = {}
    for name, scale in arguments.sweeps:
        with failures.catch_errors(name):
            sweep, runners = timer.prepare_sweep(name, scale)
            timings = timer.time_sweep(name, sweep, runners)
            flop_count = minimum_flops.count(name, sweep, timings.results)
            cell_count = count_cells(sweep)
            target = get_sweep_target(name, cell_count)
            for label, lab in labs.items():
                row = [name, f"{cell_count:,}", label]
                row += _format_timings(timings, label, baselines, target, arguments)
                if label in timings.seconds:
                    floor = flop_count / rates[label]
                    row += [f"{floor:.3g} s", f"{floor / timings.seconds[label]:.0%}"]
                if label in timings.seconds and arguments.profile:
                    with failures.catch_errors(f"{name}, profile"):
                        run = partial(run_uncached, sweep, lab, model)
                        profile = profiles[tuple(row[:3])] = profile_run(run, arguments.device)
                        row += [f"{seconds:.3f} s" for seconds in profile.get_category_seconds()]
                print_row(*row, *[""] * (len(columns) - len(row)))
    if profiles:
        _print_slowest_kernels(profiles)


def _format_timings(timings, label, baselines, target, arguments):
    """The table cells from "Stereotax" to "Difference", for the lab called `label`."""
    seconds = timings.seconds
    valid = {key for key in seconds if timings.differences[key] <= TOLERANCE[arguments.dtype]}

    def format_time(key):
        if key not in seconds:
            return "failed" if key == label else ""
        if key not in valid:
            return f"{seconds[key]:.3g} s (WRONG RESULTS)"
        has_speedup = key != label and label in valid
        speedup = f" ({seconds[key] / seconds[label]:.2f}x)" if has_speedup else ""
        return f"{seconds[key]:.3g} s{speedup}"

    speedup = seconds[HOOKS] / seconds[label] if label in valid else None
    return [
        *map(format_time, [label, *baselines]),
        describe_target(target, speedup, arguments.device, arguments.dtype),
        f"{timings.differences[label]:.0e}" if label in seconds else "",
    ]


def _print_slowest_kernels(profiles, kernel_count=5):
    print_header("Sweep", "Cells", "Lab", "Kernel", "Category", "Time")
    for key, profile in profiles.items():
        for name, seconds in profile.kernel_seconds.most_common(kernel_count):
            print_row(*key, name[:70], classify_kernel(name), f"{seconds:.3f} s")


def main(argv=None):
    arguments, failures = parse_arguments(argv), FailureLog()
    with prepare_model(arguments) as (model, _):
        labs = load_labs(model, arguments)
        python, model_options = (
            arguments.transformer_lens,
            (model, arguments.device, arguments.dtype),
        )
        client = TransformerLensClient(python, *model_options) if python else nullcontext()
        with client as transformer_lens:
            causal_lm = load_causal_lm(*model_options)
            compare_sweeps(arguments, model, causal_lm, labs, failures, transformer_lens)
    failures.exit_if_failed()


if __name__ == "__main__":
    main()
