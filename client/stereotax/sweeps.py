"""Labelled conditions from a grid of parameters."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import product
from typing import Any

from pydantic_core import to_json

from stereotax_schemas.errors import InvalidSpec
from stereotax_schemas.gc_pause import pause_gc
from stereotax_schemas.specs.base import get_type_tag, to_list, to_python
from stereotax_schemas.specs.experiment import Condition

_MAX_LABEL_LENGTH = 120


@pause_gc()
def sweep(
    edits: Callable[..., Any],
    /,
    *,
    name: str | None = None,
    prompts: Sequence[str] | None = None,
    **grid: Iterable[Any],
) -> list[Condition]:
    """A condition for each combination of the `grid`'s values, with those values as its labels.

    `edits` takes one value of each axis, by keyword, and returns an edit or a list of edits.
    An axis that is a dict passes its values and is labelled by its keys; one of long lists
    or arrays, by their positions. `name` prefixes each condition's name,
    and `prompts` restricts the conditions to some prompts.

        sweep(lambda block, dose: Steer(layers=block, strength=dose, vector="v"),
              block=range(30), dose=[1, 2])
    """
    if not grid:
        raise InvalidSpec("sweep: give at least one axis, such as block=range(12)")
    conditions = []
    for point in product(*(_label_axis(axis, values) for axis, values in grid.items())):
        labels = {axis: label for axis, (label, _) in zip(grid, point, strict=True)}
        values = {axis: value for axis, (_, value) in zip(grid, point, strict=True)}
        suffix = ",".join(f"{axis}={label}" for axis, label in labels.items())
        condition = {
            "name": f"{name}:{suffix}" if name else suffix,
            "edits": to_list(edits(**values)),
            "prompts": prompts,
            "labels": labels,
        }
        conditions.append(Condition.parse(condition))
    return conditions


def _label_axis(axis: str, values: Iterable[Any]) -> list[tuple[Any, Any]]:
    """The axis's (label, value) pairs."""
    if isinstance(values, Mapping):
        points = [(_to_label(key), value) for key, value in values.items()]
    elif isinstance(values, Iterable) and not isinstance(values, str):
        # The rows of a matrix stay arrays, so that arithmetic on them is still arithmetic.
        items = list(values if getattr(values, "ndim", 0) > 1 else to_python(values))
        points = [(_to_label(value), value) for value in items]
        if any(
            len(str(label)) > _MAX_LABEL_LENGTH and label is not value for label, value in points
        ):
            points = list(enumerate(items))
    else:
        raise InvalidSpec(f"sweep.{axis}: expected a list of values; for one, write [{values!r}]")
    if not points:
        raise InvalidSpec(f"sweep.{axis}: has no values")
    return points


def _to_label(value: Any) -> Any:
    value = list(value) if isinstance(value, range) else to_python(value)
    if get_type_tag(value) in ("<list>", "<object>"):
        return to_json(value, fallback=to_python).decode()
    return value
