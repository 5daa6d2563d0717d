"""What an experiment's measures need beside the cells' states: tracked tokens and vectors."""

from collections.abc import Iterable

from stereotax_schemas.specs.measures import Answers, EditSize, Generate, StateMeasure
from stereotax_schemas.specs.selectors import as_selector
from stereotax_schemas.validation.experiment import ValidatedExperiment
from stereotax_schemas.validation.measures import get_measure_site
from stereotax_schemas.validation.sites import SiteSelection
from stereotax_worker.compiler.conditions import ConditionResolver
from stereotax_worker.compiler.cost_model import CostModel
from stereotax_worker.compiler.vector_requests import TargetPositions
from stereotax_worker.engine.language_model import LanguageModel
from stereotax_worker.measures.registry import create_executors
from stereotax_worker.models.weight_cache import LensStore
from stereotax_worker.models.words import encode_single_token


class MeasureInputs:
    def __init__(
        self,
        model: LanguageModel,
        validated: ValidatedExperiment,
        conditions: ConditionResolver,
        lenses: LensStore,
    ) -> None:
        self._model, self._measures, self._positions = (
            model,
            validated.measures,
            conditions.positions,
        )
        self.specs = [measure.spec for measure in validated.measures]
        self.executors = create_executors(model, self.specs, lenses)
        self.has_edit_size = any(isinstance(spec, EditSize) for spec in self.specs)
        self.has_continuation = any(
            isinstance(spec, Answers | Generate) or getattr(spec, "continuation", None)
            for spec in self.specs
        )
        hook_indices = [index for executor in self.executors for index in executor.hook_indices]
        if self.has_edit_size:
            hook_indices += [edit.hook_indices[-1] for edit in conditions.all_edits]
        self.last_hook_index = max(hook_indices, default=0)
        self.tracked_tokens: dict[str, dict[int, list[int]]] = {
            measure.spec.table: {} for measure in validated.measures if measure.tokens
        }
        """Token ids, by measure and prompt index."""
        self.vector_requests: dict[str, dict[int, dict[str, int]]] = {
            measure.spec.table: {} for measure in validated.measures if measure.vectors
        }
        """Indices into `PositionResolver.requests`, by measure, prompt index and label."""

    def count_vectors(self, prompt_index: int) -> tuple[int, ...]:
        """By measure."""
        return tuple(len(measure.vectors.get(prompt_index, ())) for measure in self._measures)

    def resolve_prompt(self, prompt_index: int, cost_model: CostModel) -> None:
        """Add one prompt to `tracked_tokens` and `vector_requests`."""
        for measure, executor, reads in zip(
            self._measures, self.executors, cost_model.read_requests, strict=True
        ):
            spec = measure.spec
            if measure.tokens:
                words = measure.tokens[prompt_index]
                token_ids = {encode_single_token(self._model.tokenizer, *word) for word in words}
                self.tracked_tokens[spec.table][prompt_index] = sorted(token_ids)
            if measure.vectors:
                assert isinstance(spec, StateMeasure)
                selection = as_selector(spec.positions), tuple(reads[0].positions)
                target = TargetPositions(self._positions.prompts[prompt_index], (selection,))
                site_selection, layers = SiteSelection(get_measure_site(spec)), executor.layers
                self.vector_requests[spec.table][prompt_index] = {
                    label: self._positions.request_vector(node, site_selection, layers, target)
                    for label, node in measure.vectors[prompt_index]
                }

    def get_request_indices(self, prompt_indices: Iterable[int]) -> set[int]:
        """The vector requests of all measures on these prompts."""
        if not self.vector_requests:
            return set()
        return {
            request_index
            for prompt_index in prompt_indices
            for by_prompt in self.vector_requests.values()
            for request_index in by_prompt[prompt_index].values()
        }
