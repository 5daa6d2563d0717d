"""A cell: one prompt, with a condition's edits as hooks."""

from functools import partial

import torch

from stereotax_data.passages import read_reference_passages
from tests.reference.edit_arithmetic import apply_edit, is_clamped
from tests.reference.model import Hooks
from tests.reference.selectors import select_layers, select_positions
from tests.reference.vectors import VectorRequest, list_vectors


class Cell:
    def __init__(self, cells, prompt, edits):
        self.cells, self.prompt, self.edits = cells, prompt, edits
        self.model, self.vectors = cells.model, cells.vectors
        self._outputs = {}

    def run(self, continuation=()):
        """The pass over the prompt and `continuation`, and the size of each change made in it."""
        ids = (*self.prompt.ids, *continuation)
        if ids not in self._outputs:
            hooks, sizes = (
                Hooks(blocked=build_knockout_masks(self.model, self.edits, self.prompt, len(ids))),
                [],
            )
            for index, edit in enumerate(self.edits):
                # Donors, references and other cells run now, while the model has no hooks.
                for location, columns, change in self._iter_edit_functions(edit, continuation):
                    sizes.append({"edit": index, **location})
                    hook = partial(
                        _apply_edit_function, change, location["position"], columns, sizes[-1]
                    )
                    hooks.changes[location["site"], location["layer"]].append(hook)
            self._outputs[ids] = self.model.run(ids, hooks), sizes
        return self._outputs[ids]

    def _iter_edit_functions(self, edit, continuation):
        ids, sites = (*self.prompt.ids, *continuation), list(self._iter_sites(edit))
        selector = edit.get("positions", "last" if edit["kind"] == "patch" else "all")
        norms = self._get_matched_norms(edit["match"], continuation) if "match" in edit else None
        for site, layer, columns in sites:
            for position in select_positions(selector, self.prompt, len(ids)):
                request, options = VectorRequest(self.prompt, site, columns, selector, position), {}
                if edit["kind"] == "lesion":
                    vectors = [_compute_fill(self.model, edit, site, layer)[columns]]
                else:
                    specs = self.prompt.resolve_list(list_vectors(edit))
                    vectors = [self.vectors.evaluate(vector, layer, request) for vector in specs]
                if is_clamped(edit, sites):
                    clean = self.vectors.run_clean(ids).states[site, layer]
                    options["clean"] = clean[position, columns]
                if norms is not None:
                    options["norm"] = norms[layer, position]
                location = {"site": site, "layer": layer, "position": position}
                yield location, columns, partial(apply_edit, edit, vectors=vectors, **options)

    def _get_matched_norms(self, match, continuation):
        sizes = self.cells.get_cell(self.prompt, match["condition"]).run(continuation)[1]
        matched = [size for size in sizes if size["edit"] == match.get("edit", 0)]
        return {(size["layer"], size["position"]): size["delta_norm"] for size in matched}

    def _iter_sites(self, edit):
        model = self.model
        if edit["kind"] == "lesion":
            for site in ("heads", "neurons"):
                for layer in range(model.n_layers):
                    units = {
                        unit
                        for unit_layer, unit in edit.get(site, [])
                        if unit_layer % model.n_layers == layer
                    }
                    if units:
                        yield (
                            site,
                            layer,
                            model.get_head_columns(units) if site == "heads" else [*units],
                        )
        elif edit["kind"] != "knockout":
            site, vectors = edit.get("site", "resid"), list_vectors(edit)
            all_indices = list(range(model.widths[site]))
            columns = model.get_head_columns(edit["heads"]) if "heads" in edit else all_indices
            if match := edit.get("match"):
                other = self.cells.edits[match["condition"]][match.get("edit", 0)]
                vectors += list_vectors(other) * (other.get("layers") == edit.get("layers"))
            for layer in self.vectors.layers(edit.get("layers"), site, vectors, self.prompt):
                yield site, layer, columns


def _apply_edit_function(change, position, columns, size, state):
    before = state[position, columns]
    state[position, columns] = after = change(before)
    size.update(delta_norm=float((after - before).norm()), state_norm=float(before.norm()))


def build_knockout_masks(model, edits, prompt, length):
    """layer -> [heads, queries, keys], true where one of `edits` knocks attention out."""
    masks = {}
    for edit in edits:
        if edit["kind"] == "knockout":
            heads = edit.get("heads", range(model.n_heads))
            queries = select_positions(edit.get("queries", ["last", "generated"]), prompt, length)
            keys = select_positions(edit["keys"], prompt, length)
            edges = torch.meshgrid(*map(_to_index_tensor, (heads, queries, keys)), indexing="ij")
            for layer in select_layers(edit["layers"], model.n_layers):
                empty = torch.zeros(model.n_heads, length, length, dtype=torch.bool)
                masks.setdefault(layer, empty)[edges] = True
    return masks


def _to_index_tensor(items):
    return torch.tensor(items, dtype=torch.long)


def _compute_fill(model, edit, site, layer):
    if edit.get("fill", "mean") == "zero":
        return torch.zeros(model.widths[site], dtype=model.dtype)
    assert edit.get("fill", "mean") == "mean", "the reference makes no draws"
    return _compute_reference_means(
        model, tuple(edit.get("reference", read_reference_passages()[:24]))
    )[site, layer]


def compute_reference_states(model, texts):
    """(site, layer) -> [tokens, width] over all the texts, each cut as a lesion's reference is."""
    limit = min(512, model.context)
    passes = [model.run(model.tokenizer.encode(text)[:limit]).states for text in texts]
    return {location: torch.cat([states[location] for states in passes]) for location in passes[0]}


def _compute_reference_means(model, texts):
    if texts not in model.means:
        states = compute_reference_states(model, texts)
        model.means[texts] = {location: state.mean(0) for location, state in states.items()}
    return model.means[texts]
