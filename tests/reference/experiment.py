"""A whole experiment, cell by cell."""

from tests.reference import measures
from tests.reference.cell import Cell
from tests.reference.prompts import as_list, tokenize_prompt
from tests.reference.vectors import VectorEvaluator


class CellFactory:
    """Any prompt under any of an experiment's conditions."""

    def __init__(self, model, experiment, artifacts):
        self.model, self.prompts, self._cells = model, {}, {}
        for index, spec in enumerate(experiment["prompts"]):
            spec = {"text": spec} if isinstance(spec, str) else spec
            self.prompts[str(spec.get("id", index))] = tokenize_prompt(model.tokenizer, spec)
        self.conditions = experiment.get("conditions", [{"name": "clean"}])
        self.edits = {each["name"]: each.get("edits", []) for each in self.conditions}
        self.vectors = VectorEvaluator(self, experiment.get("vectors", {}), artifacts)

    def get_cell(self, prompt, condition):
        key = repr(prompt.spec), condition
        return self._cells.setdefault(key, Cell(self, prompt, self.edits[condition]))


def run(model, experiment, artifacts=None, sampled=None):
    """table -> rows as dicts. `artifacts` maps an artifact's id to its arrays.

    Tokens that are drawn at a temperature are taken from the tables `sampled`.
    """
    cells = CellFactory(model, experiment, artifacts)
    specs = {spec.get("name", spec["kind"]): spec for spec in experiment["measures"]}
    tables = {name: [] for name in specs}
    for prompt_id, prompt in cells.prompts.items():
        for condition in cells.conditions:
            if prompt_id in condition.get("prompts", cells.prompts):
                cell = cells.get_cell(prompt, condition["name"])
                keys = {
                    "prompt": prompt_id,
                    **prompt.spec.get("labels", {}),
                    **_get_condition_columns(condition),
                }
                texts = {
                    name: _generate_samples(cell, spec, (sampled or {}).get(name), keys)
                    for name, spec in specs.items()
                    if spec["kind"] == "generate"
                }
                for name, spec in specs.items():
                    rows = texts[name] if name in texts else _compute_rows(cell, spec, texts)
                    tables[name] += [{**keys, **row} for row in rows]
    for name, spec in specs.items():
        if spec.get("over") == "prompts":
            tables[name] = list(
                _reduce_over_prompts(tables[name], spec["reduce"], cells.conditions)
            )
    return tables


def _get_condition_columns(condition):
    return {"condition": condition["name"], **condition.get("labels", {})}


def _generate_samples(cell, spec, sampled, keys):
    sampled_ids = [None]
    if spec.get("temperature"):
        matching_rows = [
            row for row in sampled if all(row[k] == keys[k] for k in ("prompt", "condition"))
        ]
        sampled_ids = [
            matching_rows[sample]["token_ids"] for sample in range(spec.get("samples", 1))
        ]
    return [
        {"sample": i, **measures.generate(cell, spec, ids)} for i, ids in enumerate(sampled_ids)
    ]


def _compute_rows(cell, spec, texts):
    name, continuations = spec.get("continuation"), [()]
    if name is None and "generated" in as_list(spec.get("positions", spec.get("queries"))):
        name = "generate"
    if name in cell.prompt.answers:
        continuations = [cell.prompt.answers[name]]
    elif name is not None:
        continuations = [row["token_ids"] for row in texts[name]]
    for sample, continuation in enumerate(continuations):
        rows = list(getattr(measures, spec["kind"])(cell, spec, continuation))
        if "reduce" in spec and spec.get("over") != "prompts":
            rows = measures.reduce_states(rows, spec["reduce"])
        yield from ({**row, "sample": sample} if continuations[1:] else row for row in rows)


def _reduce_over_prompts(rows, reduction, conditions):
    for condition in conditions:
        matching_rows = [row for row in rows if row["condition"] == condition["name"]]
        for row in measures.reduce_states(matching_rows, reduction):
            yield {"prompt": None, **_get_condition_columns(condition), **row}
