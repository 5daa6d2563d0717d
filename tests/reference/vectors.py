"""The value of a vector at one layer and position."""

from dataclasses import dataclass
from functools import cache

import torch

from tests.reference.lenses import PlainLens
from tests.reference.prompts import TokenizedPrompt, as_list, encode_single_token, tokenize_prompt
from tests.reference.selectors import select_layers, select_positions, select_positions_in_order


@dataclass
class VectorRequest:
    """The prompt, site and position at which a vector is evaluated."""

    prompt: TokenizedPrompt
    site: str
    columns: list
    selector: object
    position: int


def list_vectors(spec):
    """The vectors that an edit, a measure, a vector or a term refers to directly."""
    fields = ("vector", "vectors", "source", "target", "onto", "terms")
    return [vector for field in fields for vector in as_list(spec.get(field, []))]


def project_onto(full_vector, vectors):
    """The component of `full_vector` in the span of `vectors`."""
    units = torch.nn.functional.normalize(torch.stack(vectors), dim=1)
    return torch.linalg.pinv(units, atol=1e-5) @ (units @ full_vector)


class VectorEvaluator:
    def __init__(self, cells, named, artifacts):
        self.cells, self.model, self.named, self.artifacts = cells, cells.model, named, artifacts
        self.run_clean = cache(self.model.run)

    def lens(self, spec):
        name = spec.get("lens", "logit")
        return PlainLens(self.model, None if name == "logit" else self.artifacts[name])

    def layers(self, selector, site, specs, prompt):
        """A band keeps only the layers of every lens that `specs` use."""
        layers = select_layers(selector, self.model.n_layers, site)
        lenses = list(self._iter_lenses(specs, prompt)) if isinstance(selector, str) else []
        return [layer for layer in layers if all(layer in lens.layers for lens in lenses)]

    def _iter_lenses(self, specs, prompt):
        for spec in prompt.resolve_list(specs):
            spec = self.named[spec] if isinstance(spec, str) else spec
            if "from_layer" not in spec:
                yield self.lens(spec)
                yield from self._iter_lenses(list_vectors(spec), prompt)

    def evaluate(self, vector, layer, request):
        vector = request.prompt.resolve_variable(vector)
        if isinstance(vector, str):
            vector = self.named[vector]
        source = vector.get("from_layer", layer)
        source = source[layer] if isinstance(source, dict) else source
        return getattr(self, f"_{vector['kind']}")(vector, source % self.model.n_layers, request)

    def _values(self, vector, layer, request):
        values = vector["values"]
        return self._select_columns(values[layer] if isinstance(values, dict) else values, request)

    def _stored(self, vector, layer, request):
        array = self.artifacts[vector["artifact"]][vector["key"]]
        return self._select_columns(array[layer] if array.ndim == 2 else array, request)

    def _select_columns(self, values, request):
        values = torch.tensor(values, dtype=self.model.dtype)
        return values if len(values) == len(request.columns) else values[request.columns]

    def _activation(self, vector, layer, request):
        means = []
        for donor in request.prompt.resolve_list(vector["prompts"]):
            if isinstance(donor, dict):
                donor = tokenize_prompt(self.model.tokenizer, donor)
            else:
                donor = request.prompt if donor == "self" else self.cells.prompts[str(donor)]
            if "position" in vector:
                positions = select_positions(vector["position"], donor)
            else:
                prompt_positions, donor_positions = (
                    select_positions_in_order(request.selector, p) for p in (request.prompt, donor)
                )
                positions = [
                    dict(zip(prompt_positions, donor_positions, strict=True))[request.position]
                ]
            if "condition" in vector:
                output = self.cells.get_cell(donor, vector["condition"]).run()[0]
            else:
                output = self.run_clean(tuple(donor.ids))
            site = vector.get("site", request.site)
            means.append(output.states[site, 0 if site == "embed" else layer][positions].mean(0))
        return torch.stack(means).mean(0)[request.columns]

    def _token(self, vector, layer, request):
        token = encode_single_token(
            self.model.tokenizer, request.prompt.resolve_variable(vector["token"])
        )
        return self.lens(vector).directions(layer, token, vector.get("gain", True))

    def _project(self, vector, layer, request):
        full_vector = self.evaluate(vector["vector"], layer, request)
        onto = [
            self.evaluate(v, layer, request) for v in request.prompt.resolve_list(vector["onto"])
        ]
        part = project_onto(full_vector, onto)
        return part if vector.get("keep", "inside") == "inside" else full_vector - part

    def _sum(self, vector, layer, request):
        return sum(
            term.get("weight", 1) * self.evaluate(term["vector"], layer, request)
            for term in vector["terms"]
        )
