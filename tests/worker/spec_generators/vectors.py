"""Vectors of every kind but `random`, and the artifacts that they name."""

from dataclasses import dataclass, replace

import numpy as np

from tests.reference.selectors import select_layers
from tests.worker.lens_files import make_lens_arrays, upload_lens
from tests.worker.spec_generators.base import MIN_PROMPT_TOKENS, SINGLE_TOKENS
from tests.worker.spec_generators.prompts import PromptGenerator

_STREAM_SITES = ("resid", "embed", "attn_out", "mlp_out")


@dataclass(frozen=True)
class VectorConstraints:
    """What a vector must satisfy at the site and layers where it is used."""

    site: str
    layers: list
    lenses: list
    """The artifact ids of the lenses that it may use."""
    is_band: bool
    aligned: bool = False
    """Whether an activation may omit `position`, to align with the edit's positions."""
    selected_heads_width: int = 0
    requires_site: bool = False
    """Whether an activation must name the site at which it is read."""


class VectorGenerator(PromptGenerator):
    def _upload_artifacts(self, upload):
        model, last_layer = self.model, self.model.n_layers - 1
        arrays = {
            f"{site}{len(shape)}": self.numpy_rng.normal(0, 0.7, shape).astype(np.float32)
            for site, width in model.widths.items()
            for shape in ((width,), (model.n_layers, width))
        }
        self.vectors_artifact = upload(arrays)
        self.artifacts, self.lenses = {self.vectors_artifact: arrays}, {}
        layer_subsets = [self._sample_indices(last_layer, max_count) for max_count in (2, 3)]
        for layers in layer_subsets if self.light else [range(last_layer), *layer_subsets]:
            vocab_size = len(model.unembedding) * self._bernoulli(0.3)
            arrays = make_lens_arrays(
                layers, self.numpy_rng, model.widths["resid"], self._bernoulli(0.4), vocab_size
            )
            lens = upload_lens(upload, arrays)
            self.artifacts[lens], self.lenses[lens] = arrays, set(layers)

    def _make_constraints(self, site_fields, **fields):
        """The constraints for an edit or measure with this `site`, `layers` and `heads`."""
        site, selector = site_fields.get("site", "resid"), site_fields.get("layers", "all")
        layers, is_band = (
            select_layers(selector, self.model.n_layers, site),
            isinstance(selector, str),
        )
        lenses = self._find_covering_lenses(layers)
        if is_band:  # At most one lens, so that the band retains a fitted layer.
            lenses = [lens for lens, fitted in self.lenses.items() if fitted & {*layers}]
            lenses = self.rng.sample(lenses, bool(lenses))
        selected_heads_width = len(site_fields.get("heads", [])) * self.model.head_dim
        return VectorConstraints(
            site,
            layers,
            lenses * (site != "embed"),
            is_band,
            selected_heads_width=selected_heads_width,
            **fields,
        )

    def _find_covering_lenses(self, layers):
        lower_layers = {*layers} - {self.model.n_layers - 1}
        return [lens for lens, fitted in self.lenses.items() if lower_layers <= fitted]

    def _random_named_vectors(self):
        terms = [{"vector": "state"}, {"weight": -0.6, "vector": self._random_activation(None)}]
        return {"state": self._random_activation(None), "contrast": {"kind": "sum", "terms": terms}}

    def _random_vars(self):
        donors = (
            *self.ids,
            self.ids[:2],
            self._random_text_prompt(self._random_words(MIN_PROMPT_TOKENS, 6)),
        )
        words = self.rng.sample(SINGLE_TOKENS, self._choose(1, 2, 3))
        return {
            "donor": self.rng.choice(donors),
            "word": self._choose(*SINGLE_TOKENS, self._random_token_id()),
            "vector": self._choose("state", "contrast", self._random_activation(None)),
            "concepts": [{"kind": "token", "token": word} for word in words],
        }

    def _random_activation(self, aligned):
        passage = self._random_text_prompt(self._random_words(MIN_PROMPT_TOKENS, 6))
        donors, condition_field = [*self.ids, "self", passage], {}
        if aligned is not None:
            donors += [{"var": "donor"}] * 2
            if self.donor_conditions and self._bernoulli(0.5):
                condition, donors = self.rng.choice(self.donor_conditions)
                condition_field = {"condition": condition}
        chosen = self.rng.sample(donors, min(len(donors), self._choose(1, 1, 2)))
        vector = {"kind": "activation", "prompts": chosen, **condition_field}
        return vector if aligned else {**vector, "position": self._random_prompt_positions()}

    def _random_values(self, constraints):
        site_width = self.model.widths[constraints.site]
        width = self._choose(site_width, constraints.selected_heads_width or site_width)

        def random_numbers():
            return self.numpy_rng.normal(0, 0.7, width).round(3).tolist()

        if self._bernoulli(0.5):
            by_layer = {layer: random_numbers() for layer in constraints.layers}
            return {"kind": "values", "values": by_layer}
        return {"kind": "values", "values": random_numbers()}

    def _random_token(self):
        word = self.rng.choice(SINGLE_TOKENS)
        return self._choose(word, self._random_token_id(), {"exact": "a"}, {"var": "word"}, "7")

    def _random_lens_field(self, constraints):
        if not constraints.lenses:
            return {}
        return self._sample_fields(0.7, lens=self.rng.choice(constraints.lenses))

    def _random_token_vector(self, constraints, token):
        return {
            "kind": "token",
            "token": token,
            **self._sample_fields(0.4, gain=False),
            **self._random_lens_field(constraints),
        }

    def _random_directions(self, constraints, count):
        """Not parallel to each other or to a state, where only rounding error would remain."""
        return [
            self._random_token_vector(constraints, word)
            if constraints.site in _STREAM_SITES and self._bernoulli(0.5)
            else self._random_noisy_vector(constraints)
            for word in self.rng.sample(SINGLE_TOKENS, count)
        ]

    def _random_noisy_vector(self, constraints):
        terms = [
            {"vector": self._random_values(constraints)},
            {"vector": self._random_vector(constraints, 1)},
        ]
        return self._choose(self._random_values(constraints), {"kind": "sum", "terms": terms})

    def _random_list_var(self, constraints):
        """A list with one list-valued var, or an empty list."""
        return [{"var": "concepts"}] * (constraints.site in _STREAM_SITES and self._bernoulli(0.3))

    def _random_vector(self, constraints, depth=0):
        kinds = ["values", "stored", "activation", "activation"]
        kinds += ["named"] * (not constraints.requires_site)
        kinds += ["token"] * 2 * (constraints.site in _STREAM_SITES)
        kinds += ["sum", "project"] * (depth < 2)
        kind = self.rng.choice(kinds)
        if kind == "named":
            return self._choose("state", "contrast", {"var": "vector"})
        from_layer_field = {}
        if self._bernoulli(0.2):
            sources = {
                layer: self.rng.randrange(self.model.n_layers) for layer in constraints.layers
            }
            first_source = sources[constraints.layers[0]]
            source, layers = self._choose(
                (first_source, [first_source]), (sources, sorted({*sources.values()}))
            )
            from_layer_field = {"from_layer": source}
            constraints = replace(
                constraints,
                layers=layers,
                lenses=self._find_covering_lenses(layers),
                requires_site=constraints.requires_site or constraints.site == "embed",
            )

        def random_child():
            return self._random_vector(constraints, depth + 1)

        def values():
            return self._random_values(constraints)

        match kind:
            case "values":
                vector = values()
            case "stored":
                vector = {
                    "artifact": self.vectors_artifact,
                    "key": f"{constraints.site}{self._choose(1, 2)}",
                }
            case "activation":
                vector = self._random_activation(constraints.aligned)
                may_name_site = constraints.site in _STREAM_SITES and self._bernoulli(0.3)
                if constraints.requires_site or may_name_site:
                    sites = [s for s in _STREAM_SITES if s != "embed" or not from_layer_field]
                    vector["site"] = self.rng.choice(sites)
            case "token":
                vector = self._random_token_vector(constraints, self._random_token())
            case "sum":
                weights = [self.rng.uniform(-0.7, 0.7) for _ in range(self._choose(1, 2))]
                terms = [{"weight": weight, "vector": random_child()} for weight in weights]
                vector = {"terms": [{"vector": random_child()}, *terms]}
            case "project":
                # One operand is always random, so neither component is only rounding error.
                projected, onto = self._choose(
                    (random_child(), [values(), values()]), (values(), [random_child()])
                )
                onto += onto[:1] * self._bernoulli(0.3)
                vector = {
                    "vector": projected,
                    "onto": onto,
                    **self._sample_fields(0.6, keep="rest"),
                }
        return {"kind": kind, **vector, **from_layer_field}
