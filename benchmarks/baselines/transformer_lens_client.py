"""Runs the sweeps in a subprocess, since TransformerLens needs another version of transformers."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import torch

from benchmarks.sweeps import ANSWER, REFERENCE_TEXTS, RELATIONS
from stereotax_worker.models import heap

_SCRIPT_PATH = Path(__file__).with_name("transformer_lens_sweeps.py")
# Stereotax sets these for its own process, where the other baselines benefit from them too.
_MALLOC_ENVIRONMENT = {f"MALLOC_{name}_": str(size) for name, size in heap.MALLOC_SETTINGS.items()}


class TransformerLensClient:
    """A context manager. The model is loaded once, and the process is idle between sweeps."""

    def __init__(self, python, model, device, dtype):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        environment = os.environ | _MALLOC_ENVIRONMENT | {"TQDM_DISABLE": "1"}
        environment["OMP_NUM_THREADS"] = str(torch.get_num_threads())
        self._process = subprocess.Popen([python, _SCRIPT_PATH], env=environment, **pipes)
        self._send_request(
            model=str(model),
            device=device,
            dtype=dtype,
            answer=ANSWER,
            reference_texts=REFERENCE_TEXTS,
            relation_count=len(RELATIONS),
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self._process:
            self._process.terminate()

    def time_sweep(self, name, sweep, max_seconds):
        """The sweep's seconds, the indices of the cells that ran, and their results.

        No batch starts after `max_seconds`. The time is then extrapolated to all cells, with the
        setup counted once. With None, all cells run.
        """
        fields = {"conditions": sweep.conditions, "new_tokens": getattr(sweep, "new_tokens", None)}
        reply = self._send_request(name=name, sweep=vars(sweep) | fields, max_seconds=max_seconds)
        return reply["seconds"], np.array(reply["cells"]), np.array(reply["results"])

    def _send_request(self, **request):
        line = json.dumps(request, default=lambda values: np.asarray(values).tolist())
        print(line, file=self._process.stdin, flush=True)
        if not (reply := self._process.stdout.readline()):
            raise subprocess.CalledProcessError(self._process.wait(), self._process.args)
        return json.loads(reply)
