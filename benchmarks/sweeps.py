"""The benchmark sweeps: their inputs as plain data, and each as a Stereotax experiment.

Every implementation starts from `sweep.texts` and `sweep.conditions`, which has one parameter value
for each condition. It returns a number or a row for each cell, ordered by prompt, then condition.
"""

import re
import statistics
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from stereotax_data.passages import read_reference_passages

COUNTRIES = "Italy Japan France Egypt Peru India Canada Kenya Spain China Brazil Norway".split()  # noqa: SIM905
RELATIONS = ["capital", "currency", "language", "continent", "national anthem"]
PATCH_TEMPLATE = "When {} and John went to the store on a cold morning, John gave a"
ANSWER = " the"
REFERENCE_TEXTS = read_reference_passages()[:24]


def list_operands(count):
    """`count` distinct words: the countries, then words of the passages, then pseudowords."""
    words = re.findall(r"\b[a-z]{3,}\b", " ".join(read_reference_passages()))
    pseudowords = map("".join, product(*["bdfgklmnprstvz", "aeiou"] * 2, "lnrstx"))
    return list(dict.fromkeys([*COUNTRIES, *words, *pseudowords]))[:count]


def create_relation_prompts(scale):
    """60 × `scale` pairs of a text and the character range of its operand."""
    prompts = []
    for operand in list_operands(12 * scale):
        for relation in RELATIONS:
            prefix = f"The {relation} of "
            prompts.append((f"{prefix}{operand} is", (len(prefix), len(prefix) + len(operand))))
    return prompts


def create_answer_prompts(texts, **fields):
    """Prompt dicts that score `ANSWER`. Each of `fields` has one value for each text."""
    return [
        {"text": text, "answers": {"a": ANSWER}}
        | {name: values[index] for name, values in fields.items()}
        for index, text in enumerate(texts)
    ]


def count_cells(sweep):
    return len(sweep.texts) * len(sweep.conditions)


def _create_relation_texts(scale):
    return [text for text, _ in create_relation_prompts(scale)]


def _create_excerpts(passages, count, word_count, step):
    """Excerpts that start `step` words apart. Each wraparound raises the word stride."""
    words = " ".join(passages).split()
    starts = (divmod(step * index, len(words)) for index in range(count))
    return [
        " ".join(words[(start + i * (1 + wraparounds)) % len(words)] for i in range(word_count))
        for wraparounds, start in starts
    ]


def _get_workspace_layers(config):
    last_layer = config.num_hidden_layers - 1
    return [layer for layer in range(last_layer + 1) if 38 <= 100 * layer / last_layer <= 92]


def _create_conditions(edits):
    return [{"name": str(index), "edits": [edit]} for index, edit in enumerate(edits)]


def _score_answers(lab, experiment):
    result = lab.run(experiment | {"measures": [{"kind": "answers"}]}, progress=False)
    return result["answers"].logprob.to_numpy()


def _generate_tokens(lab, experiment, token_count):
    measure = {"kind": "generate", "max_new_tokens": token_count, "ignore_eos": True}
    result = lab.run(experiment | {"measures": [measure]}, progress=False)
    return np.array(result["generate"].token_ids.tolist())


@dataclass
class SteerSweep:
    """One vector at eight strengths, added to the last token over the workspace band."""

    texts: list
    layers: list
    vector: np.ndarray
    conditions = (-2.0, -1.0, -0.5, -0.25, 0.25, 0.5, 1.0, 2.0)

    @classmethod
    def build(cls, config, tokenizer, scale):
        vector = np.random.default_rng(0).standard_normal(config.hidden_size, np.float32)
        return cls(_create_relation_texts(scale), _get_workspace_layers(config), vector)

    def run(self, lab, model):
        prompts = create_answer_prompts(self.texts)
        return _score_answers(lab, self._create_experiment(model, prompts, positions="last"))

    def _create_experiment(self, model, prompts, **edit_fields):
        edit = {"kind": "steer", "layers": self.layers, "vector": "v", **edit_fields}
        return {
            "model": model,
            "prompts": prompts,
            "vectors": {"v": {"kind": "values", "values": self.vector}},
            "conditions": _create_conditions(edit | {"strength": s} for s in self.conditions),
        }


class PrefixSweep(SteerSweep):
    """The steering sweep, with the same 500 tokens before every prompt."""

    prefix_length = 500

    @classmethod
    def build(cls, config, tokenizer, scale):
        sweep = super().build(config, tokenizer, scale)
        prefix_ids = tokenizer(" ".join(REFERENCE_TEXTS)).input_ids[: cls.prefix_length]
        prefix = tokenizer.decode(prefix_ids)
        return replace(sweep, texts=[f"{prefix}\n{text}" for text in sweep.texts])


class GenerateSweep(SteerSweep):
    """One vector, added over the workspace band at every position while 64 tokens are generated."""

    conditions = (0.25,)
    new_tokens = 64

    @classmethod
    def build(cls, config, tokenizer, scale):
        """Exactly 64 × `scale` prompts of one length, which need neither padding nor buckets."""
        row_count = 64 * scale
        for factor in (4, 16, 64):
            sweep = super().build(config, tokenizer, factor * scale)
            lengths = [len(ids) for ids in tokenizer(sweep.texts).input_ids]
            mode = statistics.mode(lengths)
            texts = [text for text, n in zip(sweep.texts, lengths, strict=True) if n == mode]
            if len(texts) >= row_count:
                return replace(sweep, texts=texts[:row_count])
        raise ValueError(f"scale {scale} needs {row_count} prompts of one length, not {len(texts)}")

    def run(self, lab, model):
        return _generate_tokens(lab, self._create_experiment(model, self.texts), self.new_tokens)


@dataclass
class KnockoutSweep:
    """The last token may not attend to the operand, in a window of a fifth of the layers."""

    texts: list
    spans: list
    conditions: list
    """Ranges of layers."""

    @classmethod
    def build(cls, config, tokenizer, scale):
        layer_count = config.num_hidden_layers
        width = max(layer_count // 5, 1)
        windows = [range(start, start + width) for start in range(0, layer_count - width + 1, 2)]
        texts, spans = map(list, zip(*create_relation_prompts(scale), strict=True))
        return cls(texts, spans, windows)

    def run(self, lab, model):
        edit = {"kind": "knockout", "keys": "operand"}
        spans = [{"operand": span} for span in self.spans]
        experiment = {
            "model": model,
            "prompts": create_answer_prompts(self.texts, spans=spans),
            "conditions": _create_conditions(edit | {"layers": each} for each in self.conditions),
        }
        return _score_answers(lab, experiment)


@dataclass
class PatchSweep:
    """Patches each layer and position from a donor that differs by one word."""

    texts: list
    donors: list
    conditions: list
    """(layer, position) pairs."""

    @classmethod
    def build(cls, config, tokenizer, scale):
        length = len(tokenizer(PATCH_TEMPLATE.format("Mary")).input_ids)
        texts = [PATCH_TEMPLATE.format(word) for word in ["Mary", *list_operands(8 * scale)]]
        texts = [text for text in texts if len(tokenizer(text).input_ids) == length][: 2 * scale]
        grid = list(product(range(config.num_hidden_layers), range(length)))
        return cls(texts[0::2], texts[1::2], grid)

    def run(self, lab, model):
        edit = {"kind": "patch", "vector": "donor"}
        prompt_vars = [{"d": {"text": text}} for text in self.donors]
        experiment = {
            "model": model,
            "prompts": create_answer_prompts(self.texts, vars=prompt_vars),
            "vectors": {"donor": {"kind": "activation", "prompts": [{"var": "d"}]}},
            "conditions": _create_conditions(
                edit | {"layers": layer, "positions": position}
                for layer, position in self.conditions
            ),
        }
        return _score_answers(lab, experiment)


@dataclass
class HeadLesionSweep:
    """Each head alone is set to its mean over `REFERENCE_TEXTS`. Measures the loss."""

    texts: list
    conditions: list
    """(layer, head) pairs."""

    @classmethod
    def build(cls, config, tokenizer, scale):
        texts = _create_excerpts(read_reference_passages()[24:], scale, word_count=50, step=53)
        layers, heads = range(config.num_hidden_layers), range(config.num_attention_heads)
        return cls(texts, list(product(layers, heads)))

    def run(self, lab, model):
        edits = ({"kind": "lesion", "heads": [head]} for head in self.conditions)
        experiment = {
            "model": model,
            "prompts": self.texts,
            "conditions": _create_conditions(edits),
            "measures": [{"kind": "loss"}],
        }
        return lab.run(experiment, progress=False)["loss"].nll.to_numpy()


@dataclass
class ComposeSweep:
    """The last token's state becomes its operand's mean + a relation's mean − the grand mean."""

    texts: list
    layers: list
    conditions = range(len(RELATIONS))
    new_tokens = 8

    @classmethod
    def build(cls, config, tokenizer, scale):
        return cls(_create_relation_texts(scale), _get_workspace_layers(config))

    def run(self, lab, model):
        grid = np.arange(len(self.texts)).reshape(-1, len(RELATIONS))  # [operands, relations]

        def create_mean(prompts):
            return {"kind": "activation", "prompts": prompts, "position": "last"}

        def create_patch(column):
            terms = [{"vector": "row"}, {"vector": create_mean(column)}]
            vector = {"kind": "sum", "terms": [*terms, {"vector": "all", "weight": -1}]}
            return {"kind": "patch", "layers": self.layers, "vector": vector}

        rows = np.repeat(grid, len(RELATIONS), axis=0)
        experiment = {
            "model": model,
            "prompts": [
                {"text": text, "vars": {"row": row}}
                for text, row in zip(self.texts, rows, strict=True)
            ],
            "vectors": {"row": create_mean([{"var": "row"}]), "all": create_mean(grid.ravel())},
            "conditions": _create_conditions(map(create_patch, grid.T)),
        }
        return _generate_tokens(lab, experiment, self.new_tokens)


@dataclass
class LensSweep:
    """The ten likeliest tokens' log-probabilities at each layer of the last token."""

    texts: list
    conditions = (None,)

    @classmethod
    def build(cls, config, tokenizer, scale):
        return cls(_create_excerpts(read_reference_passages(), 200 * scale, word_count=10, step=11))

    def run(self, lab, model):
        experiment = {"model": model, "prompts": self.texts, "measures": [{"kind": "lens"}]}
        table = lab.run(experiment, progress=False)["lens"]
        return table.logprob.to_numpy().reshape(len(self.texts), -1)


SWEEPS = {
    "steer": SteerSweep,
    "knockout": KnockoutSweep,
    "patch": PatchSweep,
    "heads": HeadLesionSweep,
    "compose": ComposeSweep,
    "prefix": PrefixSweep,
    "lens": LensSweep,
    "generate": GenerateSweep,
}
