"""The jobs of the `analogy` study: fit an offset, and read out its effect on test sentences."""

from collections.abc import Sequence
from typing import Any, Unpack

import numpy as np
import pandas as pd

from stereotax.lab import Lab
from stereotax.result import Result
from stereotax.studies import Bench, Common
from stereotax.studies.factors import FloatArray
from stereotax_data.sentence_pairs import SentencePair
from stereotax_schemas.errors import InvalidSpec
from stereotax_schemas.specs.experiment import Prompt
from stereotax_schemas.specs.measures import Capture
from stereotax_schemas.specs.sentences import Decode, SentenceCondition, Similarity
from stereotax_schemas.specs.vectors import Random, Sum, Term, Values, Var


class OffsetBench(Bench):
    models = ("encoder", "autoencoder")

    def __init__(
        self,
        lab: Lab,
        model: str,
        decode: Decode,
        normalize: bool,
        language: str | None,
        **common: Unpack[Common],
    ) -> None:
        super().__init__("analogy", lab, model, **common)
        self._decode = decode if self.info.kind == "autoencoder" else None
        if self._decode:
            self.record(beams=decode.beams, max_new_tokens=decode.max_new_tokens)
        elif decode != Decode():
            raise InvalidSpec(f"beams, max_new_tokens: {model} has no decoder; omit them")
        self._encoding_options = {"normalize": normalize, "language": language}
        self.record(readout="decoding" if self._decode else "retrieval", **self._encoding_options)
        self._offsets: dict[str, FloatArray] = {}

    def run(self, **fields: Any) -> Result:
        return super().run(kind="sentences", **self._encoding_options, **fields)

    def fit_offset(self, name: str, pairs: Sequence[SentencePair]) -> None:
        """Fit the transformation `name` as the mean of z(after) − z(before)."""
        result = self.run(prompts=[text for pair in pairs for text in (pair.before, pair.after)])
        embeddings = result.array().astype(np.float64)
        before, after = embeddings[::2], embeddings[1::2]
        self._offsets[name] = offset = (after - before).mean(axis=0)
        rows = {
            "transformation": name,
            "before": [pair.before for pair in pairs],
            "after": [pair.after for pair in pairs],
            "align": _compute_cosines(after - before, offset),
            "before_norm": np.linalg.norm(before, axis=1),
            "n_unknown": result["prompts"]["n_unknown"].to_numpy().reshape(-1, 2).sum(axis=1),
        }
        self.keep("training", pd.DataFrame(rows))
        self.keep("offsets", pd.DataFrame({"transformation": [name], "offset": [offset.tolist()]}))

    def apply_offset(self, name: str, pairs: Sequence[SentencePair]) -> pd.DataFrame:
        """Return a row for each pair and condition. The job runs twice, to test determinism."""
        pair_count = len(pairs)
        texts = [pair.before for pair in pairs] + [pair.after for pair in pairs]
        near_misses = [[pair.before, *pair.near_misses] for pair in pairs] * 2
        prompts = [
            Prompt(text=text, vars={"misses": misses})
            for text, misses in zip(texts, near_misses, strict=True)
        ]
        terms = [Term(vector=Values(values=self._offsets[part])) for part in name.split("+")]
        readout = self._decode or Similarity(candidates=[*texts, Var(var="misses")], top_k=1)
        fields = {
            "prompts": prompts,
            "vectors": {name: Sum(terms=terms)},
            "conditions": _build_conditions(name, pair_count),
        }
        result = self.run(**fields, measures=[Capture(), readout])
        repeated = self.run(**fields, measures=[readout])

        cells, output_column = result[readout.table], "text" if self._decode else "candidate"
        prompt_indices = cells["prompt"].astype(int).to_numpy()
        conditions = cells["condition"].to_numpy()
        pair_indices, is_reverse = prompt_indices % pair_count, conditions == "symmetry"
        source_indices = pair_indices + pair_count * is_reverse
        target_indices = pair_indices + pair_count * ~is_reverse
        embeddings = result.array().astype(np.float64)
        unedited = embeddings[np.isin(conditions, ["baseline", "ceiling"])]  # in the order of texts
        rows = pd.DataFrame(
            {
                "transformation": name,
                "condition": conditions,
                "pair": pair_indices,
                "source": [texts[index] for index in source_indices],
                "target": [texts[index] for index in target_indices],
                "output": cells[output_column],
                "repeat": repeated[readout.table][output_column],
                "cosine": _compute_cosines(embeddings, unedited[target_indices]),
                "n_unknown": result["prompts"]["n_unknown"].to_numpy()[prompt_indices],
            }
        )
        if self._decode:
            return rows.assign(finish=cells["finish"])
        return rows.assign(candidates=[len({*texts, *near_misses[i]}) for i in pair_indices])


def _build_conditions(offset: str, pair_count: int) -> list[SentenceCondition]:
    """The first `pair_count` prompts are the `before` sentences, and the rest the `after` ones."""
    before, after = ([str(start + i) for i in range(pair_count)] for start in (0, pair_count))
    random = Random(like=offset, per="prompt")
    return [
        SentenceCondition(name="offset", offset=offset, prompts=before),
        SentenceCondition(name="random", offset=random, prompts=before),
        SentenceCondition(name="baseline", prompts=before),
        SentenceCondition(name="ceiling", prompts=after),
        SentenceCondition(name="symmetry", offset=offset, strength=-1, prompts=after),
    ]


def _compute_cosines(a: FloatArray, b: FloatArray) -> FloatArray:
    """Reduce the last axis. A zero vector, as from a pair with equal embeddings, gives 0."""
    norms = np.linalg.norm(a, axis=-1) * np.linalg.norm(b, axis=-1)
    return np.asarray((a * b).sum(axis=-1) / np.where(norms > 0, norms, 1))
