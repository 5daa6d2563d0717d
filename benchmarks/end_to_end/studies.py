"""Times every study, from the call to its saved rows, summary and report.

The large size runs on a tiny model and synthetic grids, so that all other work dominates.
"""

import json
from functools import partial
from importlib.resources import files
from itertools import product

import pandas as pd
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from benchmarks.end_to_end.interfaces import INTERFACE_TITLES, open_interfaces
from benchmarks.report import print_header, print_row, time_call
from benchmarks.sweeps import list_operands
from stereotax.studies.bench import Bench, NotApplicable
from stereotax.studies.catalogue import find_study

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
OPERATOR_COUNT = 10
OPERAND_COUNTS = {
    **{"factorize": 1000, "swap": 45, "dose": 10, "nulls": 3, "layer-sweep": 33},
    **{"compose": 55, "vocab-split": 20, "lesion": 100, "knockout": 200},
}
"""At the large size, for each study that takes a grid."""


def save_tiny_chat_model(directory):
    """A tiny random Llama, with a chat tokenizer in which most built-in words are one token."""
    sources = sorted(
        filter(lambda f: f.is_file(), files("stereotax_data.builtin").iterdir()), key=str
    )
    texts = [" " + source.read_text(encoding="utf-8").replace(",", " , ") for source in sources]
    tokenizer = AutoTokenizer.from_pretrained(CHAT_MODEL)
    tokenizer = tokenizer.train_new_from_iterator(texts, vocab_size=16_000, show_progress=False)
    tokenizer.save_pretrained(directory)
    torch.manual_seed(0)
    shape = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
    config = LlamaConfig(
        vocab_size=len(tokenizer), num_hidden_layers=8, initializer_range=0.2, **shape
    )
    AutoModelForCausalLM.from_config(config).save_pretrained(directory)
    return str(directory)


def time_studies(models, names, interfaces, directory, quick):
    """Print a row for each study in `names`, on the first of `models` that it applies to."""
    size = "quick" if quick else "large"
    print_header(
        *("Study", "Model", "Cells"),
        *(INTERFACE_TITLES[interface] for interface in interfaces),
        caption=f"Seconds for a {size} study, and the share of them spent outside its jobs:",
    )
    for index, model in enumerate(models):
        if names:
            state_directory = directory / f"{size}-studies-{index}"
            names = _time_on_model(model, names, interfaces, state_directory, quick)
    for name in names:
        print_row(name, "does not apply", *[""] * (1 + len(interfaces)))


def _time_on_model(model, names, interfaces, directory, quick):
    """Returns the names of the studies that do not apply to `model`."""
    skipped_names = []
    with open_interfaces(model, interfaces, directory) as (labs, run_command):
        runners = {interface: partial(_run_in_lab, lab) for interface, lab in labs.items()}
        runners["cli"] = partial(_run_in_cli, run_command)
        lab = labs.get("python", labs.get("http"))
        lab.model(model)
        for name in names:
            try:
                takes_lens = "lens" in find_study(name).get_options()
                options = {"lens": _get_lens_path(lab, model, directory)} if takes_lens else {}
                if name in OPERAND_COUNTS and not quick:
                    options["data"] = _save_grid(OPERAND_COUNTS[name], directory)
                row = []
                for interface in interfaces:
                    output_directory = directory / interface / name
                    run = partial(runners[interface], name, model, quick, options, output_directory)
                    seconds, _ = time_call(run)
                    jobs = json.loads((output_directory / "study.json").read_bytes())["jobs"]
                    job_seconds = sum(job["timings"]["total"] for job in jobs)
                    row.append(f"{seconds:.1f} ({1 - job_seconds / seconds:.0%})")
            except NotApplicable:
                skipped_names.append(name)
            else:
                last_lab = labs["http" if interface == "cli" else interface]
                cell_count = sum(last_lab.job(job["job"]).status().cells for job in jobs)
                print_row(name, model.rpartition("/")[2], f"{cell_count:,}", *row)
    return skipped_names


def _run_in_lab(lab, name, model, quick, options, output_directory):
    find_study(name).load_function()(lab, model, quick=quick, progress=False, **options).save(
        output_directory
    )


def _run_in_cli(run_command, name, model, quick, options, output_directory):
    flags = [f"--{option}={value}" for option, value in options.items()] + ["--quick"] * quick
    run_command("study", name, "--model", model, "--out", output_directory, *flags)


def _get_lens_path(lab, model, directory):
    """Fits the quick lens once for all interfaces, since `benchmarks.fitting` times the fit."""
    if not (path := directory / "lens.safetensors").exists():
        Bench("lens", lab, model, quick=True, progress=False).lens().save(path)
    return path


def _save_grid(operand_count, directory):
    """Returns the path of a CSV grid whose answers are arbitrary words."""
    words = list_operands(OPERATOR_COUNT + operand_count)
    template = "The {operator} of {operand} is"
    rows = [
        (words[OPERATOR_COUNT + i], words[k], words[(i + k) % len(words)], template)
        for i, k in product(range(operand_count), range(OPERATOR_COUNT))
    ]
    table = pd.DataFrame(rows, columns=["operand", "operator", "answer", "template"])
    directory.mkdir(exist_ok=True)
    table.to_csv(path := directory / f"grid-{operand_count}.csv", index=False)
    return path
