"""Measures the floor that rounding puts under an effect, in each dtype.

A state patched with itself should change nothing, and nor should the other cells of a batch.

python -m benchmarks.rounding
"""

import stereotax as sx
from benchmarks.harness import DTYPES, create_parser, load_lab, prepare_model
from benchmarks.report import FailureLog, print_header, print_row
from benchmarks.sweeps import create_answer_prompts, create_relation_prompts

_COLUMNS = ("Self-patch, mean", "largest", "largest KL", "Alone or batched, mean", "largest")


def measure_floors(lab, model):
    """A value for each of `_COLUMNS`."""
    prompts = create_answer_prompts([text for text, _ in create_relation_prompts(1)])
    base = {"model": model, "measures": [{"kind": "answers"}, {"kind": "kl"}]}
    unbatched = [
        lab.run(base | {"prompts": [p]}, progress=False)["answers"].logprob[0] for p in prompts
    ]
    own_state = sx.Activation(prompts="self")
    patches = sx.sweep(
        lambda block: sx.ComposedPatch(layers=block, vector=own_state),
        block=range(0, lab.model(model).n_layers, 3),
    )
    conditions = [{"name": "clean"}, *patches]
    result = lab.run(base | {"prompts": prompts, "conditions": conditions}, progress=False)
    logprobs = result["answers"].logprob.to_numpy().reshape(len(prompts), -1)
    patched, batched = abs(logprobs[:, 1:] - logprobs[:, :1]), abs(logprobs[:, 0] - unbatched)
    return patched.mean(), patched.max(), result["kl"].kl.max(), batched.mean(), batched.max()


def print_floors(lab, model):
    floors = measure_floors(lab, model)
    print_header("dtype", *_COLUMNS, caption="The rounding floor, in nats.")
    print_row(lab.model(model).dtype, *(f"{floor:.1g}" for floor in floors))


def main(argv=None):
    parser = create_parser(__doc__)
    parser.add_argument(
        "--dtypes", nargs="+", default=DTYPES, choices=DTYPES, help="each loads and compiles anew"
    )
    arguments, failures = parser.parse_args(argv), FailureLog()
    with prepare_model(arguments) as (model, _):
        for dtype in arguments.dtypes:
            lab_options = (model, arguments.device, dtype, arguments.compile)
            with failures.catch_errors(dtype), load_lab(*lab_options, kernels="auto") as lab:
                print_floors(lab, model)
    failures.exit_if_failed()


if __name__ == "__main__":
    main()
