"""Seeded random primitives."""

import random

import numpy as np

from tests.tiny import WORDS

SINGLE_TOKENS = ("cat", "dog", "river", "city", "red", "blue", "one", "two")
MIN_PROMPT_TOKENS = 4


class BaseGenerator:
    def __init__(self, model, seed, light):
        self.model, self.light = model, light
        self.rng = random.Random(seed)
        self.numpy_rng = np.random.default_rng(self.rng.getrandbits(32))

    def _choose(self, *options):
        return self.rng.choice(options)

    def _bernoulli(self, probability):
        return self.rng.random() < probability

    def _sample_fields(self, probability, **fields):
        """Keep each field with `probability`, so that defaults are tested too."""
        return {name: value for name, value in fields.items() if self._bernoulli(probability)}

    def _sample_indices(self, count, max_count):
        """Between 1 and `max_count` distinct indices below `count`."""
        return self.rng.sample(range(count), self.rng.randint(1, min(count, max_count)))

    def _random_words(self, min_count, max_count):
        return self.rng.choices(
            [*WORDS, "zebra", "12", "café"], k=self.rng.randint(min_count, max_count)
        )

    def _random_token_id(self):
        return self.rng.randrange(4, len(self.model.tokenizer))
