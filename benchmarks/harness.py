"""What the benchmarks share: options, a scratch directory, loaded models and a service."""

import argparse
import os
import tempfile
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM
from transformers.utils.logging import disable_progress_bar

import stereotax as sx
from benchmarks.random_model import SHAPES, save_random_model
from benchmarks.report import time_call
from stereotax_server.launcher.launch import launch_service

DTYPES = ("float32", "float16", "bfloat16")
_COMPILE_VALUES = {"auto": "auto", "true": True, "false": False}


def create_parser(description):
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument(
        "--model",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help=f"a Llama-like model, or random weights shaped like one of {', '.join(SHAPES)}",
    )
    parser.add_argument("--device", default="cpu")
    add_compile_option(parser)
    return parser


def add_compile_option(parser):
    parser.add_argument(
        "--compile",
        nargs="?",
        const="true",
        default="auto",
        choices=_COMPILE_VALUES,
        help="the labs' `compile`; alone it means true (default: auto, which compiles on CUDA)",
    )


def add_baseline_options(parser):
    parser.add_argument("--dtype", default="float32", choices=DTYPES)
    parser.add_argument(
        "--transformer-lens",
        metavar="PYTHON",
        help="an interpreter that has transformer-lens 4; without one, it is left out",
    )


@contextmanager
def create_scratch_directory():
    """A temporary directory, which also holds STEREOTAX_HOME."""
    disable_progress_bar()
    with tempfile.TemporaryDirectory() as directory:
        os.environ["STEREOTAX_HOME"] = str(Path(directory) / "home")
        yield Path(directory)


@contextmanager
def prepare_model(arguments):
    """Yields the model's name or directory, and a directory for scratch files."""
    with create_scratch_directory() as scratch_directory:
        model = arguments.model
        if model in SHAPES:
            model = save_random_model(model, scratch_directory / "model", arguments.device)
        yield model, scratch_directory


def load_lab(model, device, dtype, compile, kernels="torch"):
    """A local lab with `model` loaded. Prints the load time, the compiled paths and fallbacks."""
    lab = sx.local(device, dtype, kernels=kernels, compile=_COMPILE_VALUES[compile])
    seconds, info = time_call(partial(lab.model, model))
    print_model_info("Stereotax", info, seconds)
    return lab


def print_model_info(label, info, load_seconds):
    execution = f"{info.describe_execution()} (kernels={info.kernels})"
    print(f"{label} loaded the model in {load_seconds:.1f} s, {execution}.", flush=True)
    for fallback in info.describe_fallbacks():
        print(f"FALLBACK: {fallback}", flush=True)


def load_labs(model, arguments):
    """By label. On a CPU: an eager lab, one with oneDNN if that is the default, a compiled one."""
    load = partial(load_lab, model, arguments.device, arguments.dtype)
    if arguments.device != "cpu":
        lab = load(arguments.compile)
        return {"compiled" if lab.model(model).compiled else "eager": lab}
    labs = {"same kernels": load("false")}
    if arguments.dtype == "float32":
        labs["defaults"] = load("false", kernels="auto")
        if labs["defaults"].model(model).kernels == "torch":
            labs.pop("defaults").close()
    if arguments.compile == "true":
        labs["compiled"] = load("true")
    return labs


def start_service(state_directory, model, worker_options=()):
    """A context manager that runs Redis, the server and one worker, and yields their address."""
    state_directory.mkdir(exist_ok=True)
    options = {"host": "127.0.0.1", "port": 0, "worker_options": ["--quiet", *worker_options]}
    store = str(state_directory / "files")
    return launch_service(state_directory, {model: []}, files=store, **options)


def load_causal_lm(model, device, dtype):
    """The unmodified transformers model, which the baselines run."""
    device_map = None if device == "cpu" else device
    causal_lm = AutoModelForCausalLM.from_pretrained(
        model, dtype=dtype, device_map=device_map, use_kernels=False
    )
    return causal_lm.requires_grad_(False)


def copy_with_shared_weights(causal_lm):
    return deepcopy(causal_lm, {id(weight): weight for weight in causal_lm.parameters()})


def describe_configuration(arguments):
    device = arguments.device
    hardware = torch.cuda.get_device_name(device) if device.startswith("cuda") else device
    return (
        f"{arguments.model}, {arguments.dtype}, {hardware}, {torch.get_num_threads()} threads, "
        f"torch {torch.__version__}."
    )
