"""Generates valid experiments that stress an engine that shares work between cells."""

from tests.reference import experiment as reference
from tests.reference.prompts import tokenize_prompt
from tests.worker.spec_generators.measures import MeasureGenerator


class RandomExperiment(MeasureGenerator):
    """`spec` is the experiment. `artifacts` has the arrays of each artifact that it may name.

    `upload` is `lab.upload`. With `light`, the experiment is small enough for a pretrained model.
    """

    def __init__(self, model, seed, upload, light=False):
        super().__init__(model, seed, light)
        self._upload_artifacts(upload)
        self.ids = [f"p{index}" for index in range(2 if light else self.rng.randint(2, 5))]
        self.rng.shuffle(self.ids)
        prompts = [{**prompt, "vars": self._random_vars()} for prompt in self._random_prompts()]
        self.tokenized_prompts = [tokenize_prompt(model.tokenizer, prompt) for prompt in prompts]
        self.donor_conditions = []
        """Pairs of a condition's name and the donors that may run under it."""
        kinds = self._random_measure_kinds()
        self.has_continuation = "answers" in kinds or "generate" in kinds
        conditions = self._random_conditions()
        self.has_continuation = True
        self.spec = {
            "model": model.name,
            "prompts": prompts,
            "vectors": self._random_named_vectors(),
            "conditions": conditions,
            "measures": self._random_measures(kinds),
        }

    def expected(self, sampled=None, model=None):
        """The reference's tables, with the sampled tokens of the tables `sampled`."""
        return reference.run(model or self.model, self.spec, self.artifacts, sampled)
