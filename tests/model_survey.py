"""Builds a tiny random model of every causal-LM type, and tests each one that the engine serves.

python -m tests.model_survey            # all types; writes docs/model-types.md
python -m tests.model_survey olmo2 phi  # only prints these

A served model must match its own forward pass on a steering sweep with shared prefixes, on prompts
past its attention window, and in generation. The exit status is 1 if one does not.
"""

import argparse
import os
import sys
import tempfile
import textwrap
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import stereotax as sx
from tests.tiny import save_tiny_model

PAGE = Path(__file__).parents[1] / "docs" / "model-types.md"
TOLERANCE = 1e-4
NEW_TOKEN_COUNT = 3
FAMILY_NAMES = {"gemma3": "gemma3_multimodal"}


def measure_error(lab, name):
    """The largest difference in a log-probability, or in a logit that decides a generated token."""
    info, rng = lab.model(name), np.random.default_rng(0)
    prefix, vector = rng.integers(10, 200, 20).tolist(), rng.normal(size=info.width)
    prompts = [prefix + rng.integers(10, 200, length).tolist() for length in (1, 9, 60)]
    steer = sx.Steer(layers=1, positions="all", vector=sx.Values(values=vector.tolist()))
    experiment = sx.Experiment(
        model=name,
        prompts=[{"token_ids": ids, "answers": {"a": [7]}} for ids in prompts],
        conditions=[{"name": "clean"}, {"name": "steered", "edits": [steer]}],
        measures=[sx.Answers(), sx.Generate(max_new_tokens=NEW_TOKEN_COUNT, ignore_eos=True)],
    )
    result = lab.run(experiment, progress=False)

    model = transformers.AutoModelForCausalLM.from_pretrained(name, attn_implementation="eager")
    children = model.get_decoder().children()
    blocks = next(child for child in children if isinstance(child, torch.nn.ModuleList))
    offset, errors = torch.zeros(info.width), []

    def add_offset(_module, _arguments, output):
        (output[0] if isinstance(output, tuple) else output).add_(offset)

    blocks[1].register_forward_hook(add_offset)
    for row, generated in zip(
        result["answers"].itertuples(), result["generate"].token_ids, strict=True
    ):
        offset.copy_(torch.tensor(vector) * (row.condition == "steered"))
        token_ids = torch.tensor([prompts[int(row.prompt)] + generated[:-1]])
        with torch.no_grad():
            logits = model(token_ids, use_cache=False).logits[0, -NEW_TOKEN_COUNT:]
        errors.append(abs(float(logits[0].log_softmax(0)[7]) - row.logprob))
        errors += (logits.amax(1) - logits[range(NEW_TOKEN_COUNT), generated]).tolist()
    return max(errors)


def survey_type(model_type, directory):
    """Its status (`served`, `refused`, `untested` or `wrong`), and a detail."""
    try:
        name = save_tiny_model(FAMILY_NAMES.get(model_type, model_type), directory)
    except Exception as error:
        return "untested", f"{type(error).__name__}: {str(error).strip():.150}"
    with sx.local("cpu") as lab:
        try:
            missing_sites = lab.model(name).missing_sites
        except sx.InvalidSpec as error:
            return "refused", str(error).replace(name, model_type).partition("since ")[2] or str(
                error
            )
        try:
            error = measure_error(lab, name)
        except Exception as error:
            return "wrong", f"{type(error).__name__}: {str(error).strip():.150}"
    if not error <= TOLERANCE:
        return "wrong", f"an error of {error:.2g}"
    return "served", ", ".join(missing_sites)


def format_page(outcomes):
    served, others = defaultdict(list), defaultdict(list)
    for model_type, (status, detail) in sorted(outcomes.items()):
        (served[detail] if status == "served" else others[status]).append(f"`{model_type}`")
    summary = (
        f"`python -m tests.model_survey` writes this page. Of the {len(outcomes)} causal-LM types "
        f"in transformers {transformers.__version__}, {sum(map(len, served.values()))} are served "
        f"and match their own forward pass within {TOLERANCE:g} on tiny random weights. "
        f"{len(others['refused'])} are refused with the reason. The survey cannot build a tiny "
        f"model of the other {len(others['untested'])}, which are served only if they pass the "
        "[load-time check](models.md#the-load-time-check)."
    )
    rows = [
        f"| {sites or 'none'} | {', '.join(types)} |" for sites, types in sorted(served.items())
    ]
    table = "\n".join(["| Missing sites | `model_type` |", "|---|---|", *rows])
    return f"# Model types\n\n{textwrap.fill(summary, 100)}\n\n{table}\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("types", nargs="*")
    selected_types, outcomes = parser.parse_args().types, {}
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    for model_type in selected_types or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        with tempfile.TemporaryDirectory() as directory:
            os.environ["STEREOTAX_HOME"] = f"{directory}/home"
            outcomes[model_type] = survey_type(model_type, Path(directory, "model"))
        print(model_type, *outcomes[model_type], sep=" | ", flush=True)
    if any(status == "wrong" for status, _ in outcomes.values()):
        sys.exit(1)
    if not selected_types:
        PAGE.write_text(format_page(outcomes))


if __name__ == "__main__":
    main()
