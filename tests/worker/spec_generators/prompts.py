"""Prompts that share prefixes, and selectors that are valid on all of them."""

from tests.worker.spec_generators.base import MIN_PROMPT_TOKENS, BaseGenerator

_ANSWERS = ("Rome", "Tokyo", "quixotic zebra", "7", "42 legs", ", and", " blue")


class PromptGenerator(BaseGenerator):
    def _random_prompts(self):
        is_long = not self.light and self._bernoulli(0.25)
        length_range = (100, 125) if is_long else (MIN_PROMPT_TOKENS, 6 if self.light else 10)
        texts = [self._random_words(*length_range) + self._random_words(0, 3)]
        while len(texts) < len(self.ids):
            earlier = self.rng.choice(texts)
            prefix = earlier[: max(MIN_PROMPT_TOKENS, len(earlier) - self.rng.randint(1, 5))]
            extended = earlier + self._random_words(1, 3)
            unrelated = self._random_words(MIN_PROMPT_TOKENS, 9)
            diverging = prefix + self._random_words(1, 4)
            texts.append(self._choose(earlier, prefix, diverging, extended, unrelated))
        factories = [self._random_text_prompt] * 3 + [self._random_token_id_prompt]
        if self.model.tokenizer.chat_template and not self.light:
            factories.append(self._random_chat_prompt)
        default_factory = self.rng.choice(factories)
        prompts = []
        for id, words in zip(self.ids, texts, strict=True):
            factory = self._choose(*[default_factory] * 3, self.rng.choice(factories))
            prompts.append(self._add_answers_and_labels(id, factory(words)))
        return prompts

    def _random_excerpt(self, words):
        first = self.rng.randrange(len(words) - 1)
        if words.count(words[first]) == 1 and self._bernoulli(0.5):
            return words[first]
        start = sum(len(word) + 1 for word in words[:first])
        return [start, start + len(" ".join(words[first : first + self._choose(1, 2)]))]

    def _random_text_prompt(self, words):
        bos_options = ["never", "auto"] + ["always"] * bool(self.model.tokenizer.bos_token)
        return {
            "text": " ".join(words),
            "spans": {"a": self._random_excerpt(words), "b": self._random_excerpt(words)},
            **self._sample_fields(0.1, bos=self.rng.choice(bos_options), join="exact"),
        }

    def _random_token_id_prompt(self, words):
        ids = self.model.tokenizer.encode(" ".join(words))
        starts = {name: self.rng.randrange(len(ids) - 1) for name in "ab"}
        spans = {
            name: {"tokens": [start, start + self._choose(1, 2)]} for name, start in starts.items()
        }
        return {"token_ids": ids, "spans": spans, "join": "exact"}

    def _random_chat_prompt(self, words):
        messages = [{"role": "user", "content": " ".join(words)}]
        messages += [{"role": "assistant", "content": "It is"}] * self._bernoulli(0.3)
        spans = {"a": {"message": 0, "text": self._random_excerpt(words)}, "b": {"message": -1}}
        return {"messages": messages, "spans": spans, **self._sample_fields(0.2, thinking=True)}

    def _add_answers_and_labels(self, id, prompt):
        answers = [*_ANSWERS, [self._random_token_id() for _ in range(self._choose(1, 3))]]
        return {
            "id": id,
            **prompt,
            "answers": {
                "x": self.rng.choice(answers),
                **self._sample_fields(0.4, y=self.rng.choice(answers)),
            },
            "labels": self._sample_fields(0.5, group=self._choose("near", "far")),
        }

    # Selectors

    def _random_layers(self):
        count = self.model.n_layers
        start = self.rng.randrange(count)
        return self._choose(
            start,
            start - count,
            self._sample_indices(count, 3),
            {"start": start, "stop": min(count, start + self.rng.randint(1, 3))},
            {"start": -2},
            self._choose("all", "early", "workspace", "late"),
        )

    def _random_prompt_position(self):
        return self._choose(
            self.rng.randrange(-MIN_PROMPT_TOKENS, MIN_PROMPT_TOKENS),
            self.rng.randrange(-MIN_PROMPT_TOKENS, MIN_PROMPT_TOKENS),
            "last",
            "prompt",
            self._choose("a", "b"),
            {"span": self._choose("a", "b"), "token": self._choose("first", "last")},
            self._choose({"start": 1}, {"start": -3, "stop": -1}, {"stop": 2}),
        )

    def _random_prompt_positions(self):
        single = self._random_prompt_position()
        return self._choose(single, single, [self._random_prompt_position() for _ in range(2)])

    def _random_generated_positions(self):
        """Without a continuation, "generated" alone would select nothing and be refused."""
        generated_only = ["generated"] * self.has_continuation
        return self._choose("all", ["generated", self._random_prompt_position()], *generated_only)

    def _random_positions(self):
        if self._bernoulli(0.3):
            return self._random_generated_positions()
        return self._random_prompt_positions()

    def _random_aligned_positions(self):
        """The same number of positions on every prompt, with no duplicates."""
        span_token = {"span": self._choose("a", "b"), "token": self._choose("first", "last")}
        return self._choose("last", span_token, [-1, 1], {"start": -3}, ["last", 0, -2])
