"""Measures, on prompts and on generated, sampled and teacher-forced tokens."""

from tests.reference.selectors import select_positions
from tests.worker.spec_generators.edits import EditGenerator

_KINDS = ("answers", "lens", "generate", "loss", "kl", "attention", "edit_size", "capture")
_KINDS += ("probe", "decompose")


class MeasureGenerator(EditGenerator):
    def _random_measure_kinds(self):
        if self.light:  # The reference would compute every token direction of a real vocabulary.
            return [kind for kind in _KINDS if kind != "decompose"]
        return self.rng.choices([*_KINDS, "generate"], k=self._choose(1, 2, 4, 6))

    def _random_measures(self, kinds):
        names = [f"{kind}{index}" for index, kind in enumerate(kinds)]
        continuations = ["x"] + [name for name in names if name.startswith("generate")] * 2
        measures = [
            {
                "kind": kind,
                "name": name,
                **self._random_measure_fields(kind, self.rng.choice(continuations)),
            }
            for kind, name in zip(kinds, names, strict=True)
        ]
        if all("vector" in measure for measure in measures):
            measures.append({"kind": "kl"})
        return measures

    def _random_measure_fields(self, kind, continuation):
        continuation_field = {"continuation": continuation} if self._bernoulli(0.5) else {}
        if continuation_field:
            position_fields = {
                "positions": self._random_generated_positions(),
                **continuation_field,
            }
        else:
            position_fields = self._sample_fields(
                0.8, positions=self._choose("all", *[self._random_prompt_positions()] * 3)
            )
        layers = {"layers": self._random_layers()} if self.light or self._bernoulli(0.8) else {}
        match kind:
            case "answers":
                return self._sample_fields(0.4, tokens="first")
            case "lens":
                if self.light:
                    layers = {"layers": self._sample_indices(self.model.n_layers, 2)}
                tokens = [self._random_token() for _ in range(self._choose(0, 1, 3))]
                top_k = self.rng.randint(0 if tokens else 1, 3)
                return {
                    **self._random_lens_measure_fields(position_fields, layers),
                    "tokens": tokens,
                    "top_k": top_k,
                }
            case "decompose":
                return {
                    **self._random_lens_measure_fields(position_fields, layers),
                    "k": self._choose(1, 3, 6),
                }
            case "generate":
                options = self._sample_fields(
                    0.3, stop=self.rng.sample("aeiost ", 2), ignore_eos=True
                )
                if not self.light and self._bernoulli(0.3):
                    options |= {"temperature": 1.0, "samples": self._choose(1, 2, 3)}
                return {"max_new_tokens": self.rng.randint(1, 3 if self.light else 8), **options}
            case "loss":
                return {}
            case "kl":
                return position_fields
            case "attention":
                queries = {"queries": position_fields["positions"]} if position_fields else {}
                keys = (
                    self._random_positions()
                    if continuation_field
                    else self._random_prompt_positions()
                )
                keys_are_visible = continuation_field or all(
                    select_positions(keys, prompt)[0]
                    <= select_positions(position_fields.get("positions", "last"), prompt)[-1]
                    for prompt in self.tokenized_prompts
                )
                return {
                    **layers,
                    **queries,
                    "keys": keys if keys_are_visible else 0,
                    **continuation_field,
                }
            case "edit_size":
                return continuation_field
        site = self._choose("resid", *self.model.widths)
        site_fields = {"site": site, **({} if site == "embed" else layers)}
        if kind == "probe":
            constraints = self._make_constraints(site_fields)
            vectors = [self._random_vector(constraints) for _ in range(self._choose(1, 2, 3))]
            distinct = list({repr(vector): vector for vector in vectors}.values())
            return {
                **site_fields,
                **position_fields,
                "vectors": distinct + self._random_list_var(constraints),
            }
        reduce = self._sample_fields(
            0.5, reduce="mean" if self.light else self._choose("mean", "gram")
        )
        over = self._sample_fields(0.4 * bool(reduce), over="prompts")
        return {**site_fields, **position_fields, **reduce, **over}

    def _random_lens_measure_fields(self, position_fields, layers):
        constraints = self._make_constraints(layers)
        input_fields = (
            position_fields
            if self._bernoulli(0.8)
            else {"vector": self._random_vector(constraints)}
        )
        return {**layers, **self._random_lens_field(constraints), **input_fields}
