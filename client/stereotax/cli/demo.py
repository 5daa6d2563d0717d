"""`stereotax demo`: run each example spec, and summarize its result."""

import time
from argparse import Namespace
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from textwrap import fill, indent
from typing import NamedTuple

import numpy as np
import pandas as pd

from stereotax.cli.options import get_engine_flags, get_engine_options
from stereotax.lab import Lab
from stereotax.lab_factory import connect, local
from stereotax.result import Result
from stereotax_schemas.examples import TITLES, load_example
from stereotax_server.launcher.launch import launch_service
from stereotax_store.redis.store import RedisNotInstalled

_MARGIN_COLUMN = "Tokyo − Rome (logits)"


class _Summary(NamedTuple):
    question: str
    table: pd.DataFrame
    conclusion: str


def run_demo(arguments: Namespace) -> None:
    model = load_example("lens")["model"]
    print(f"Loading {model}; the first time downloads 270 MB.", flush=True)
    if arguments.compile is True:
        print("Compiling it can take a few minutes the first time.", flush=True)
    with ExitStack() as stack:
        lab = stack.enter_context(_open_lab(model, arguments, stack))
        info = lab.model(model)
        print(f"The model runs {info.describe_execution()}.", *info.describe_fallbacks(), sep="\n")
        for number, (name, title) in enumerate(TITLES.items(), start=1):
            start = time.perf_counter()
            result = lab.run(load_example(name), progress=False)
            seconds = time.perf_counter() - start
            question, table, conclusion = _SUMMARIZERS[name](result)
            rows = table.to_string(index=False, float_format="{:.2f}".format)
            body = "\n\n".join([fill(question, 92), rows, fill(conclusion, 92)])
            print(f"\n{number}. {title} (examples/{name}.json, {seconds:.2f} s)\n")
            print(indent(body, "   "), flush=True)
    print(
        "\nNext, edit an example and run it (source .venv/bin/activate first):\n"
        f"   stereotax serve --model {model}\n"
        "   stereotax run examples/steer.json      (in another terminal; --local needs no service)"
    )


def _open_lab(model: str, arguments: Namespace, stack: ExitStack) -> Lab:
    """Start a temporary service, separate from any that the user runs."""
    directory = Path(stack.enter_context(TemporaryDirectory(prefix="stereotax-demo-")))
    service = launch_service(
        directory,
        {model: []},
        host="127.0.0.1",
        port=0,
        files=str(directory / "files"),
        worker_options=["--quiet", *get_engine_flags(arguments)],
    )
    try:
        address = stack.enter_context(service)
    except RedisNotInstalled as error:
        print(fill(f"The demo runs in this process, because the service needs Redis: {error}.", 95))
        return local(**get_engine_options(arguments))
    print(f"Redis, a worker and the server are up at {address.url}.", flush=True)
    return connect(address.url, address.token)


def _summarize_lens(result: Result) -> _Summary:
    lens = result["lens"]
    tokyo = lens[lens["tracked"]].set_index("layer")["rank"]
    top = lens[lens["rank"] <= 3].groupby("layer")["token"].agg(lambda t: " ".join(map(repr, t)))
    table = pd.DataFrame({"top tokens": top, "rank of Tokyo": tokyo}).reset_index()
    best = tokyo.idxmin()
    return _Summary(
        'Where in the model does "The capital of Japan is" turn into "Tokyo"?',
        table[(table["layer"] % 5 == 0) | (table["layer"] >= 22)],
        f'"Tokyo" climbs from rank {tokyo.iloc[0]:,} after layer 0 to rank {tokyo.min()} after '
        f"layer {best}.",
    )


def _summarize_steer(result: Result) -> _Summary:
    table = _tabulate_margins(result)
    change = table.set_index("condition")["change"]
    return _Summary(
        'Can adding the direction Japan − Italy move "The capital of Italy is" to Tokyo?',
        table,
        f"The direction moves the answer {change['full']:+.1f} logits toward Tokyo; a random one "
        f"of the same length moves it {change['random']:+.1f}.",
    )


def _summarize_patch(result: Result) -> _Summary:
    table = _tabulate_margins(result)
    best = table.sort_values("change").iloc[-1]
    return _Summary(
        "Does (currency of Japan) + (capital of Italy) − (currency of Italy) make a state for "
        '"capital of Japan"? It replaces the last token\'s state in "The capital of Italy is".',
        table,
        f"Patched into the {best['condition']} layers it moves the answer {best['change']:+.1f} "
        f"logits toward Tokyo, though no donor prompt asks for Japan's capital.",
    )


def _summarize_lesion(result: Result) -> _Summary:
    table = _tabulate_probabilities(result)
    mean = table.set_index("condition")["mean"]
    return _Summary(
        "Does recalling a capital rest on a few attention heads? Each set is pinned to its mean.",
        table,
        f"The right capital's mean probability goes from {mean['clean']:.0%} to "
        f"{mean['screened']:.0%} without the two heads that a screen on other countries picked, "
        f"and to {mean['neighbours']:.0%} without the two beside them.",
    )


def _summarize_knockout(result: Result) -> _Summary:
    table = _tabulate_probabilities(result)
    mean = table.set_index("condition")["mean"]
    return _Summary(
        "In which layers does the last token read the country? Each window hides it from there.",
        table,
        f"Hiding it in layers {mean.idxmin()} hurts most: the right capital's mean probability "
        f"goes from {mean['clean']:.0%} to {mean.min():.0%}.",
    )


def _tabulate_margins(result: Result) -> pd.DataFrame:
    cells = result.margin("target", "source", baseline="clean").merge(result["generate"])
    cells["text"] = cells["text"].map(repr)
    names = {
        "condition": "condition",
        "margin": _MARGIN_COLUMN,
        "delta_margin": "change",
        "text": "says",
    }
    return cells[list(names)].rename(columns=names)


def _tabulate_probabilities(result: Result) -> pd.DataFrame:
    """The probability of each prompt's only answer, with one row per condition."""
    answers = result["answers"].assign(p=lambda rows: np.exp(rows["logprob"]))
    table = answers.pivot_table(index="condition", columns="prompt", values="p", sort=False)
    return table.add_prefix("P: ").assign(mean=table.mean(axis=1)).reset_index()


_SUMMARIZERS: dict[str, Callable[[Result], _Summary]] = {
    "lens": _summarize_lens,
    "steer": _summarize_steer,
    "patch": _summarize_patch,
    "lesion": _summarize_lesion,
    "knockout": _summarize_knockout,
}
