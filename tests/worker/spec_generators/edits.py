"""Edits, often stacked at one site, and conditions that share them or depend on each other."""

from dataclasses import replace

from tests.reference.cell import build_knockout_masks
from tests.reference.prompts import tokenize_prompt
from tests.worker.spec_generators.vectors import VectorGenerator

_REFERENCE_TEXTS = ("The river ran to the city", "A spider has eight legs, and a cat has four.")
_SITE_FIELDS = ("layers", "site", "heads")
_STATE_EDITS = ("steer", "patch", "ablate", "swap")
_MAX_DONOR_CONDITIONS = 3


class EditGenerator(VectorGenerator):
    def _random_heads_field(self, site):
        if site not in ("heads", "q", "k", "v"):
            return {}
        head_count = self.model.widths[site] // self.model.head_dim
        return self._sample_fields(0.7, heads=self._sample_indices(head_count, 3))

    def _random_site_fields(self):
        site = self._choose("resid", "resid", "resid", "heads", *self.model.widths)
        fields = {} if site == "embed" else {"layers": self._random_layers()}
        if site != "resid":
            fields["site"] = site
        return fields | self._random_heads_field(site)

    def _random_state_edit(self, site_fields):
        constraints = self._make_constraints(site_fields, aligned=self._bernoulli(0.3))
        if constraints.aligned:
            positions = {"positions": self._random_aligned_positions()}
        else:
            positions = self._sample_fields(0.8, positions=self._random_positions())
        kind = self._choose(*_STATE_EDITS, "steer", "swap")
        return site_fields | positions | self._random_operation(kind, constraints)

    def _random_operation(self, kind, constraints):
        if kind != "patch" and constraints.site in ("embed", "attn_out", "mlp_out"):
            constraints = replace(constraints, requires_site=True)
        strength = self._choose(0, -0.8, 0.3, 0.5, 1.5)
        size_fields = self._sample_fields(0.5, strength=strength, cap=self._choose(0.05, 0.5, 3))
        match kind:
            case "patch":
                fields = {"vector": self._random_vector(constraints)}
            case "steer":
                scale = self._sample_fields(0.5, scale=self._choose("unit", "relative"))
                fields = {"vector": self._random_vector(constraints), **size_fields, **scale}
            case "ablate":
                vectors = self._random_directions(constraints, self._choose(1, 2, 3))
                duplicates = vectors[: self._bernoulli(0.3)]
                fields = {"vectors": vectors + duplicates + self._random_list_var(constraints)}
            case "swap":
                source, target = self._random_directions(constraints, 2)
                clamp = self._choose(True, True, False)
                mode_fields = self._sample_fields(0.4, mode="transfer", clamp=clamp)
                fields = {"source": source, "target": target, **size_fields, **mode_fields}
        return {"kind": kind, **fields}

    def _random_matched_control(self, condition):
        """An edit matched to one of the condition's, at all or some of its layers and positions."""
        edits = enumerate(condition["edits"])
        index, other = self.rng.choice([(i, e) for i, e in edits if e["kind"] in _STATE_EDITS])
        site_fields = {field: other[field] for field in _SITE_FIELDS[:2] if field in other}
        site_fields |= self._random_heads_field(other.get("site"))
        constraints = self._make_constraints(site_fields)
        if constraints.is_band:  # Only a lens with every layer leaves both edits the same band.
            has_full_lens = bool(constraints.lenses) and not self.light
            constraints = replace(constraints, lenses=[*self.lenses][:1] * has_full_lens)
        elif self._bernoulli(0.3):
            site_fields["layers"] = self.rng.choice(constraints.layers)
        operation = self._random_operation(self._choose("steer", "swap"), constraints)
        positions = other.get("positions", "last" if other["kind"] == "patch" else "all")
        if positions == "all":
            positions = self._choose("all", self._random_positions())
        match = {"condition": condition["name"], "edit": index}
        return {**site_fields, **operation, "positions": positions, "match": match}

    def _random_lesion(self):
        counts = {"heads": self.model.n_heads, "neurons": self.model.widths.get("neurons")}
        edit = {"kind": "lesion", **self._sample_fields(0.5, positions=self._random_positions())}
        for site, count in counts.items():
            if count and self._bernoulli(0.7):
                layers = self._sample_indices(self.model.n_layers, 2)
                max_count = 2 if site == "heads" else 12
                edit[site] = [
                    [layer, unit]
                    for layer in layers
                    for unit in self._sample_indices(count, max_count)
                ]
        fills = [{"fill": "zero"}, {"reference": list(_REFERENCE_TEXTS)}]
        return edit | self.rng.choice(fills + [{}] * (not self.light and self._bernoulli(0.3)))

    def _random_knockout(self):
        return {
            "kind": "knockout",
            "layers": self._random_layers(),
            "keys": self._random_positions(),
            **self._sample_fields(
                0.5,
                queries=self._random_positions(),
                heads=self._sample_indices(self.model.n_heads, 3),
            ),
        }

    def _random_edit(self, earlier):
        """An edit to append to `earlier`, often at the site of one of those."""
        state_edits = [edit for edit in earlier if edit["kind"] in _STATE_EDITS]
        if state_edits and self._bernoulli(0.35):
            other = self.rng.choice(state_edits)
            return self._random_state_edit({f: other[f] for f in _SITE_FIELDS if f in other})
        kind = self._choose(*["state"] * 5, "lesion", "knockout")
        if kind == "state":
            return self._random_state_edit(self._random_site_fields())
        if kind == "lesion":
            return self._random_lesion()
        while True:
            edits = [*earlier, self._random_knockout()]
            if all(self._is_valid_knockout(edits, prompt) for prompt in self.tokenized_prompts):
                return edits[-1]

    def _is_valid_knockout(self, edits, prompt):
        """Whether the last edit masks an edge, and each query keeps its own or the previous key."""
        if not self._masks_an_edge(edits[-1], prompt):
            return False
        for mask in build_knockout_masks(self.model, edits, prompt, len(prompt.ids) + 3).values():
            has_no_key = mask.diagonal(0, 1, 2)[:, 1:] & mask.diagonal(-1, 1, 2)
            if has_no_key.any() or mask[:, 0, 0].any():
                return False
        return True

    def _masks_an_edge(self, edit, prompt):
        """Also true of an edit that is not a knockout."""
        masks = build_knockout_masks(self.model, [edit], prompt, len(prompt.ids)).values()
        return all(mask.tril().any() for mask in masks)

    def _random_conditions(self):
        conditions = [{"name": "c0", "edits": []}] * self._bernoulli(0.7)
        for index in range(1, 5 if self.light else self.rng.randint(3, 7)):
            condition = {"name": f"c{index}", **self._random_condition(conditions)}
            labels = self._sample_fields(0.5, dose=self._choose(0.5, 2.0))
            conditions.append(condition | {"labels": labels})
            if index <= _MAX_DONOR_CONDITIONS:
                donors = self._list_valid_donors(condition)
                self.donor_conditions.append((condition["name"], donors))
        self.rng.shuffle(conditions)
        # This edit affects every measure, so the experiment as a whole is never refused.
        vector = {**self._random_activation(None), "site": "embed"}
        global_edit = {"kind": "steer", "site": "embed", "vector": vector}
        return [*conditions, {"name": "reaching", "edits": [global_edit], "prompts": self.ids[:1]}]

    def _random_condition(self, others):
        unmatched = [other for other in others if not any("match" in e for e in other["edits"])]
        earlier = self.rng.choice(unmatched)["edits"] if unmatched and self._bernoulli(0.5) else []
        edits = self._choose(earlier[:], earlier[:-1], earlier[1:], earlier[::-1])
        for _ in range(self._choose(1, 1, 1, 2, 3) - (bool(edits) and self._bernoulli(0.3))):
            edits.append(self._random_edit(edits))
        ids = None
        if self._bernoulli(0.25):
            ids = [self.ids[i] for i in self._sample_indices(len(self.ids), 3)]
        with_state_edits = [
            other for other in unmatched if any(e["kind"] in _STATE_EDITS for e in other["edits"])
        ]
        if with_state_edits and self._bernoulli(0.4):
            edits = edits * self._bernoulli(0.5)
            for other in self.rng.choices(with_state_edits, k=self._choose(1, 1, 2)):
                other_ids = other.get("prompts", self.ids)
                if common_ids := [id for id in ids or self.ids if id in other_ids]:
                    ids, index = common_ids, self.rng.randint(0, len(edits))
                    edits.insert(index, self._random_matched_control(other))
        return {"edits": edits} | ({"prompts": ids} if ids else {})

    def _list_valid_donors(self, condition):
        ids = condition.get("prompts", self.ids)
        prompt_dependent_keywords = ("var", "self", "state", "contrast", "match")
        if any(f"'{word}'" in repr(condition["edits"]) for word in prompt_dependent_keywords):
            return ids + ["self"] * (len(ids) == len(self.ids))
        # Knockouts were validated on the prompts only, so a passage may have to be replaced.
        passage = self._random_text_prompt(self._random_words(4, 6))
        tokenized = tokenize_prompt(self.model.tokenizer, passage)
        is_valid = all(self._masks_an_edge(edit, tokenized) for edit in condition["edits"])
        return [*self.ids, "self", {"var": "donor"}, passage if is_valid else self.ids[0]]
