"""Read the same states through a lens, the logit lens, and several draws of two control lenses.

Only one random control is stored; the worker derives the other draws from it. The permuted control
scores token t by the lens's logit of π(t), so it is read as other tokens of the lens itself.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

import stereotax as sx
from stereotax.lenses.lens import Lens
from stereotax.studies.bench import Bench
from stereotax.studies.lenses.parts import record_fitted_bands

DRAW_COUNT = 10
_CONTROLS = ("random", "permuted")
_COLUMNS = ["prompt", "lens", "draw", "layer", "token_id", "rank", "logit"]


class ComparedLenses:
    def __init__(self, bench: Bench, lens: Lens, draw_count: int) -> None:
        self.layers, self.bands = bench.band("all", lens), record_fitted_bands(bench, lens)
        random_control = lens.random_control(bench.seed, temporary=True).artifact
        bench.record(control_lenses={"random": random_control})
        self._bench = bench
        self._artifacts = {
            lens.info.method: lens.artifact,
            "logit": "logit",
            "random": random_control,
            "permuted": lens.artifact,
        }
        self.permutations: list[NDArray[np.int64]] = [
            np.random.default_rng(bench.seed * draw_count + draw).permutation(bench.info.vocab_size)
            for draw in range(draw_count)
        ]
        """For each draw, the row of the unembedding by which `permuted` scores each token."""

    def read_tokens(
        self, prompts: Sequence[sx.Prompt], soft_cap: bool = True
    ) -> Iterator[pd.DataFrame]:
        """Yield, for each draw, the query's rank and logit of the token ids in the var `tracked`.

        Draw 0 has all four lenses, and later draws only the controls. Each draw is one job, which
        keeps a job's rows independent of the number of draws.
        """
        for draw, permutation in enumerate(self.permutations):
            names = _CONTROLS if draw else list(self._artifacts)
            readouts = [
                sx.LensReadout(
                    name=name,
                    lens=self._artifacts[name],
                    layers=self.layers,
                    top_k=0,
                    tokens=[sx.Var(var="permuted" if name == "permuted" else "tracked")],
                    soft_cap=soft_cap,
                    control_draw=draw if name == "random" else 0,
                )
                for name in names
            ]
            result = self._bench.run(
                prompts=[_add_permuted_tokens(prompt, permutation) for prompt in prompts],
                measures=readouts,
            )
            tables = {name: result[name].assign(lens=name, draw=draw)[_COLUMNS] for name in names}
            tables["permuted"]["token_id"] = np.argsort(permutation)[tables["permuted"]["token_id"]]
            yield pd.concat(tables.values())


def check_top_token(bench: Bench, prompts: Sequence[sx.Prompt]) -> "pd.Series[bool]":
    """Return, by prompt id, whether the model's top token is the prompt's one answer."""
    answers = bench.run(prompts=prompts, measures=[sx.Answers(tokens="first")])["answers"]
    return answers.set_index("prompt")["rank"] == 1


def _add_permuted_tokens(prompt: sx.Prompt, permutation: NDArray[np.int64]) -> sx.Prompt:
    tracked: Any = prompt.vars["tracked"]
    variables = {"tracked": tracked, "permuted": permutation[tracked].tolist()}
    return prompt.model_copy(update={"vars": variables})
