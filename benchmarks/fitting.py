"""Times a lens fit on one prompt through `sx.local()`, the usual method and TransformerLens.

python -m benchmarks.fitting --transformer-lens PYTHON
"""

import json
import subprocess
from functools import partial

import numpy as np

from benchmarks.baselines import lens_fit
from benchmarks.baselines.lens_fit import create_autograd_fitter, time_fit
from benchmarks.cuda_targets import LENS_FIT_TARGET, describe_target
from benchmarks.harness import (
    add_baseline_options,
    create_parser,
    describe_configuration,
    load_causal_lm,
    load_labs,
    prepare_model,
)
from benchmarks.report import FailureLog, print_header, print_row
from stereotax_data.passages import read_reference_passages

TOLERANCE = {"float32": 1e-3, "bfloat16": 0.2, "float16": 0.05}
"""On the norm of the difference from the usual method's matrix, over that matrix's norm."""
_AUTOGRAD_LABEL = "usual method"


def parse_arguments(argv=None):
    parser = create_parser(__doc__)
    add_baseline_options(parser)
    parser.add_argument(
        "--cases",
        nargs="+",
        default=["48", "128"],
        metavar="TOKENS[:LAYER]",
        help="the prompt's length, and the lowest source layer (0)",
    )
    return parser.parse_args(argv)


def create_lab_fitter(lab, model, text, layers, max_tokens, skip_first, **_):
    def fit():
        lens = lab.fit_lens(model, [text], layers, max_tokens, skip_first, progress=False)
        return lens.matrices().values()

    return fit


def _time_transformer_lens(python, task, scratch_directory):
    path = scratch_directory / "result.npz"
    command = [python, lens_fit.__file__, path]
    subprocess.run(command, input=json.dumps(task), text=True, check=True)
    with np.load(path) as result:
        return dict(result)


def _time_after_warm_up(create_fitter, task):
    """The warm-up fits only the highest source layer, which runs the same kernels."""
    time_fit(create_fitter(**task | {"layers": task["layers"][-1:]}))
    return time_fit(create_fitter(**task))


def _compare_case(task, causal_lm, labs, python, scratch_directory, failures):
    """Yields the table cells from "Fitter" on, for each fitter."""
    baselines = {
        _AUTOGRAD_LABEL: _time_after_warm_up(partial(create_autograd_fitter, causal_lm), task)
    }
    if python:
        baselines["TransformerLens"] = _time_transformer_lens(python, task, scratch_directory)
    baseline_seconds = min(result["wall"] for result in baselines.values())
    expected = baselines[_AUTOGRAD_LABEL]["matrices"]
    norms = np.linalg.norm(expected, axis=(1, 2))

    def format_result(label, result, target=None):
        error = (np.linalg.norm(result["matrices"] - expected, axis=(1, 2)) / norms).max()
        speedup = baseline_seconds / result["wall"]
        if not error <= TOLERANCE[task["dtype"]]:
            failures.add(f"lens fit, {label}: a matrix differs by {error:.2g} of its norm")
            speedup = None
        return [
            label,
            *(f"{result[clock]:.3g} s" for clock in ("wall", "cpu")),
            f"{speedup:.2f}x" if speedup else "WRONG RESULTS",
            describe_target(target, speedup, task["device"], task["dtype"]),
            f"{error:.0e}",
        ]

    for label, result in baselines.items():
        yield format_result(label, result)
    for label, lab in labs.items():
        result = _time_after_warm_up(partial(create_lab_fitter, lab), task)
        yield format_result(f"Stereotax, {label}", result, LENS_FIT_TARGET)


def compare_fits(arguments, model, causal_lm, labs, failures, scratch_directory):
    """Print a row for each case and fitter."""
    columns = ["Tokens", "Layers", "Fitter", "Wall", "CPU", "Speedup", "CUDA target", "Difference"]
    print_header(*columns, caption="The lens fit. Speedups are over the faster baseline.")
    for case in arguments.cases:
        with failures.catch_errors(f"lens fit {case}"):
            token_count, _, lowest_layer = case.partition(":")
            layers = list(range(int(lowest_layer or 0), causal_lm.config.num_hidden_layers - 1))
            if not layers:
                raise ValueError(f"the lowest layer, {lowest_layer}, must be below the last one")
            task = {"model": model, "device": arguments.device, "dtype": arguments.dtype}
            task |= {"text": " ".join(read_reference_passages()), "layers": layers}
            task |= {"max_tokens": int(token_count), "skip_first": 16}
            python = arguments.transformer_lens
            for row in _compare_case(task, causal_lm, labs, python, scratch_directory, failures):
                print_row(token_count, f"{layers[0]}–{layers[-1]}", *row)


def main(argv=None):
    arguments, failures = parse_arguments(argv), FailureLog()
    with prepare_model(arguments) as (model, scratch_directory):
        print(describe_configuration(arguments), flush=True)
        labs = load_labs(model, arguments)
        causal_lm = load_causal_lm(model, arguments.device, arguments.dtype)
        compare_fits(arguments, model, causal_lm, labs, failures, scratch_directory)
    failures.exit_if_failed()


if __name__ == "__main__":
    main()
