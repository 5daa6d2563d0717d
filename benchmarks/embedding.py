"""Embedding throughput through the client, against sentence-transformers called directly.

python -m benchmarks.embedding

It counts CPU time on one thread, in every process, so it needs Linux but tolerates other load.
"""

import argparse
import os
import statistics
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from random import Random

os.environ |= {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}

from sentence_transformers import SentenceTransformer

import stereotax as sx
from benchmarks.harness import create_scratch_directory, start_service
from benchmarks.report import print_header, print_row
from stereotax_data.passages import read_reference_passages

BATCH_SIZES = (8, 16, 32, 64, 128, 256)
TOLERANCE = 1e-5


def create_texts(count):
    """Distinct excerpts of 5 to 25 words of prose."""
    words, rng, texts = " ".join(read_reference_passages()).split(), Random(0), {}
    while len(texts) < count:
        start = rng.randrange(len(words) - 25)
        texts[" ".join(words[start : start + rng.randint(5, 25)])] = None
    return list(texts)


def list_child_pids():
    paths = Path("/proc/self/task").glob("*/children")
    return {int(pid) for path in paths for pid in path.read_text().split()}


def measure_cpu_seconds(function, pids, call_count):
    """The mean CPU time of a call, summed over this process and `pids`."""
    clocks = [~pid << 3 | 2 for pid in (os.getpid(), *pids)]  # as clock_getcpuclockid does
    start = sum(map(time.clock_gettime, clocks))
    for _ in range(call_count):
        function()
    return (sum(map(time.clock_gettime, clocks)) - start) / call_count


def embed_texts(lab, model, texts):
    spec = sx.SentenceExperiment(model=model, prompts=texts, normalize=True)
    return lab.run(spec, progress=False).array()


def open_labs(stack, scratch_directory, model):
    """By label, each lab with the ids of its service's processes."""
    labs = {}
    for kernels, label in (("torch", "same kernels"), ("auto", "defaults")):
        labs[f"In process, {label}"] = sx.local("cpu", kernels=kernels), set()
        earlier_pids, options = list_child_pids(), ["--device=cpu", f"--kernels={kernels}"]
        address = stack.enter_context(start_service(scratch_directory / kernels, model, options))
        lab = sx.connect(address.url, address.token)
        labs[f"Service, {label}"] = lab, list_child_pids() - earlier_pids
    return labs


def compare_encoders(text_count, encoder, labs, arguments):
    """Returns one row of the table."""
    texts, call_count = create_texts(text_count), max(min(128 // text_count, 20), 1)
    measure = partial(measure_cpu_seconds, call_count=call_count)
    encode = partial(encoder.encode, texts, normalize_embeddings=True, show_progress_bar=False)
    expected = encode()
    sizes = {min(size, text_count) for size in BATCH_SIZES}
    best_size = min(sizes, key=lambda size: measure(partial(encode, batch_size=size), ()))
    runners = {"direct": (partial(encode, batch_size=best_size), ())}
    for label, (lab, pids) in labs.items():
        embed = partial(embed_texts, lab, arguments.model, texts)
        runners[label] = embed, pids
        if not (error := abs(embed() - expected).max()) <= TOLERANCE:
            raise SystemExit(f"{label}: the embeddings differ by {error:.2g}")
    # The runners alternate, so that machine load affects all alike.
    rounds = [
        {label: measure(*runner) for label, runner in runners.items()}
        for _ in range(arguments.repeats)
    ]
    ms = {label: 1000 * statistics.median(each[label] for each in rounds) for label in runners}
    lab_cells = (f"{ms[label]:,.0f} ms ({ms['direct'] / ms[label]:.2f}x)" for label in labs)
    return [f"{text_count:,}", f"{ms['direct']:,.0f} ms (batch {best_size})", *lab_cells]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--texts", type=int, nargs="+", default=[1, 32, 512])
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    with create_scratch_directory() as scratch_directory, ExitStack() as stack:
        encoder = SentenceTransformer(arguments.model, device="cpu")
        labs = open_labs(stack, scratch_directory, arguments.model)
        print_header("Texts", "sentence-transformers", *labs)
        for text_count in arguments.texts:
            print_row(*compare_encoders(text_count, encoder, labs, arguments))


if __name__ == "__main__":
    main()
