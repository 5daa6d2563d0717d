"""Spec fragments for the tiny models, and selectors for the rows of a result."""

import numpy as np

from tests.tiny import WIDTH

ANSWERS = {"source": "Rome", "target": "Tokyo is 7"}
ITALY = {
    "id": "italy",
    "text": "The capital of Italy is",
    "spans": {"entity": "Italy"},
    "answers": ANSWERS,
}
JAPAN = {**ITALY, "id": "japan", "text": "The capital of Japan is", "spans": {"entity": "Japan"}}
LONG = {
    **ITALY,
    "id": "long",
    "text": "The cat sat on the mat and the dog ran to the river. " * 8 + "The capital of Italy is",
}
PROMPTS = [ITALY, JAPAN, LONG]

FIRST_TOKEN = [{"kind": "lens", "layers": -1}]
EVERY_STATE = {"kind": "capture", "positions": "all"}
EVERY_MEASURE = [
    {"kind": "answers"},
    {"kind": "generate", "max_new_tokens": 5},
    {"kind": "lens", "positions": ["entity", "generated"], "continuation": "generate", "top_k": 3},
    {"kind": "loss"},
    {"kind": "kl", "positions": ["last", "generated"], "continuation": "target"},
    {"kind": "attention", "keys": "entity"},
    {"kind": "capture", "positions": "last"},
]


def make_vector(seed=0, width=WIDTH):
    return {"kind": "values", "values": np.random.default_rng(seed).normal(size=width).tolist()}


def make_padded_vector(*leading_values):
    """A vector of `leading_values`, padded with zeros to `WIDTH`."""
    return {"kind": "values", "values": [*leading_values, *[0] * (WIDTH - len(leading_values))]}


def steer(**fields):
    return {"kind": "steer", "layers": 1, "vector": make_vector(), **fields}


def patch(**fields):
    return {"kind": "patch", "layers": 1, "vector": make_vector(), **fields}


def ablate(**fields):
    return {"kind": "ablate", "layers": 1, "vectors": [make_vector()], **fields}


def swap(**fields):
    return {
        "kind": "swap",
        "layers": 1,
        "source": make_vector(1),
        "target": make_vector(2),
        **fields,
    }


def knockout(**fields):
    return {"kind": "knockout", "layers": "all", "keys": "entity", **fields}


def select_rows(result, table, **filters):
    """The rows of `table` that match `filters`, a value by column name. There must be some."""
    frame = result[table]
    for column, value in filters.items():
        frame = frame[frame[column] == value]
    assert len(frame), f"{table} has no row with {filters}"
    return frame


def get_states(result, table="capture", **filters):
    return result.array(select_rows(result, table, **filters))
