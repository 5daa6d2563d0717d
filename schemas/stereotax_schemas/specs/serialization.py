"""Fast JSON paths for requests with many prompts, on their way from the client to a worker."""

from operator import itemgetter
from typing import Any, TypeVar

from pydantic_core import from_json, to_json

from stereotax_schemas.gc_pause import pause_gc
from stereotax_schemas.specs.experiment import Prompt, Request, Tokenize

RequestType = TypeVar("RequestType", bound=Request)

_BATCH_SIZE = 4096
_PROMPT_DEFAULTS = {
    name: field.get_default(call_default_factory=True)
    for name, field in Prompt.model_fields.items()
}
_PROMPT_FIELDS = set(_PROMPT_DEFAULTS)
"""Restored prompts share it, which is safe since they are frozen."""


def dump_compact_json(request: Request) -> str:
    """Omit each field that has its default in every prompt, so that the server need not parse it.

    pydantic's `exclude_defaults` would also omit the `kind` of edits and vectors.
    """
    if not isinstance(request, Tokenize):
        return request.model_dump_json()
    prompts = list(map(vars, request.prompts))
    unused_fields = {
        name
        for name, default in _PROMPT_DEFAULTS.items()
        if list(map(itemgetter(name), prompts)).count(default) == len(prompts)
    }
    return request.model_dump_json(exclude={"prompts": {"__all__": unused_fields}})


def dump_stored_json(request: Request) -> bytes:
    """`model_dump_json`, with long lists in batches, since each call holds the GIL."""
    fields = []
    for name, value in request:
        if isinstance(value, list) and len(value) > _BATCH_SIZE:
            starts = range(0, len(value), _BATCH_SIZE)
            batches = (to_json(value[start : start + _BATCH_SIZE])[1:-1] for start in starts)
            fields.append(b"%b:[%b]" % (to_json(name), b",".join(batches)))
        else:
            fields.append(request.model_dump_json(include={name})[1:-1].encode())
    return b"{%b}" % b",".join(fields)


@pause_gc()
def load_stored_json(request_type: type[RequestType], spec: bytes) -> RequestType:
    """Parse a spec that the server has validated and stored. Never call it on a user's input."""
    data = from_json(spec)
    if issubclass(request_type, Tokenize):
        data["prompts"] = list(map(restore_prompt, data["prompts"]))
    return request_type.parse(data)


def restore_prompt(fields: dict[str, Any]) -> Prompt | dict[str, Any]:
    """Skip validation if all fields are present and none holds a nested spec or a tuple."""
    is_complete = fields.keys() == _PROMPT_DEFAULTS.keys()
    if not is_complete or fields["messages"] or fields["spans"] or fields["vars"]:
        return fields
    # Several times faster than `model_construct`.
    prompt = Prompt.__new__(Prompt)
    prompt.__setstate__(
        {
            "__dict__": fields,
            "__pydantic_fields_set__": _PROMPT_FIELDS,
            "__pydantic_extra__": None,
            "__pydantic_private__": None,
        }
    )
    return prompt
