"""Times every edit, measure and study through Python, HTTP and the CLI, and how time scales.

python -m benchmarks.end_to_end
python -m benchmarks.end_to_end --parts cases --cases steer --sizes 100000x1x24 --interfaces python
"""

import argparse

from benchmarks.end_to_end import studies
from benchmarks.end_to_end.cases import (
    CASES,
    LONG_PROMPT_TOKENS,
    SHORT_PROMPT_TOKENS,
    Size,
    save_long_context_model,
    time_cases,
)
from benchmarks.end_to_end.interfaces import INTERFACE_TITLES
from benchmarks.end_to_end.scaling import time_scaling
from benchmarks.harness import create_scratch_directory
from stereotax.studies.catalogue import CATALOGUE

MODEL = "EleutherAI/pythia-70m"
PARTS = ("cases", "studies", "large-studies", "scaling")
DEFAULT_SIZES = [
    Size(1, 1, SHORT_PROMPT_TOKENS),
    Size(1, 1, LONG_PROMPT_TOKENS),
    Size(2000, 50, SHORT_PROMPT_TOKENS),
    Size(20, 5000, LONG_PROMPT_TOKENS),
]


def parse_arguments(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    subsets = {"parts": PARTS, "interfaces": INTERFACE_TITLES, "cases": CASES, "studies": CATALOGUE}
    for option, choices in subsets.items():
        parser.add_argument(f"--{option}", nargs="+", choices=choices, default=list(choices))
    parser.add_argument(
        "--sizes",
        nargs="+",
        type=lambda text: Size(*map(int, text.split("x"))),
        default=DEFAULT_SIZES,
        metavar="PROMPTSxCONDITIONSxTOKENS",
        help="of the cases (default: 1 and 100,000 cells, on short and long prompts)",
    )
    parser.add_argument(
        "--model", help=f"for all parts (default: {MODEL}; past 100 cells, a tiny random one)"
    )
    return parser.parse_args(argv)


def main(argv=None):
    arguments = parse_arguments(argv)
    interfaces = arguments.interfaces
    with create_scratch_directory() as directory:
        tiny_model = save_long_context_model(directory / "tiny")
        if "cases" in arguments.parts:
            sizes_by_model = {}
            for size in arguments.sizes:
                model = arguments.model or (MODEL if size.cell_count <= 100 else tiny_model)
                sizes_by_model.setdefault(model, []).append(size)
            for index, (model, sizes) in enumerate(sizes_by_model.items()):
                title = "a tiny random model" if model == tiny_model else model
                state_directory = directory / f"cases-{index}"
                time_cases(model, title, arguments.cases, sizes, interfaces, state_directory)
        if "studies" in arguments.parts:
            default_models = [MODEL, studies.CHAT_MODEL, studies.ENCODER]
            models = [arguments.model] if arguments.model else default_models
            studies.time_studies(models, arguments.studies, interfaces, directory, quick=True)
        if "large-studies" in arguments.parts:
            model = arguments.model or studies.save_tiny_chat_model(directory / "tiny-llama")
            models = [model, studies.ENCODER]
            studies.time_studies(models, arguments.studies, interfaces, directory, quick=False)
        if "scaling" in arguments.parts:
            time_scaling(arguments.model or tiny_model, directory / "scaling")


if __name__ == "__main__":
    main()
