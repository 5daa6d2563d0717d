"""Reading an experiment from a JSON or YAML file."""

import re
from collections.abc import Hashable
from json import JSONDecodeError
from pathlib import Path
from typing import Any, ClassVar

import yaml

from stereotax_data.formats.files import describe_json_error
from stereotax_schemas.errors import InvalidSpec
from stereotax_schemas.gc_pause import pause_gc
from stereotax_schemas.specs.base import describe_duplicate_key, load_json

_MERGE_TAG = "tag:yaml.org,2002:merge"


class _StrictLoader(yaml.SafeLoader):
    """Resolves numbers, booleans and null as JSON does, and rejects duplicate keys.

    YAML 1.1 would read the answer `No` as false, the id `007` as 7, `12:30` as 750, and the
    strength `1e-3` as text.
    """

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen_keys = set()
        for key, _ in node.value:
            if isinstance(key.value, Hashable) and key.tag != _MERGE_TAG:
                if key.value in seen_keys:
                    raise yaml.MarkedYAMLError(
                        None, None, describe_duplicate_key(key.value), key.start_mark
                    )
                seen_keys.add(key.value)
        return node


for _tag, _pattern in {
    "null": "null|~|",
    "bool": "true|false|True|False|TRUE|FALSE",
    "int": "[-+]?(0|[1-9][0-9]*)",
    "float": r"[-+]?((0|[1-9][0-9]*)(\.[0-9]+)?|\.[0-9]+)([eE][-+]?[0-9]+)?",
    "merge": "<<",
}.items():
    _StrictLoader.add_implicit_resolver(
        f"tag:yaml.org,2002:{_tag}", re.compile(f"({_pattern})$"), None
    )


@pause_gc()
def read_spec(path: Path) -> dict[str, Any]:
    """A file that ends in .json is read as JSON, any other as YAML."""
    try:
        with path.open("rb") as file:
            if path.suffix.lower() == ".json":
                spec = load_json(file.read())
            else:
                spec = yaml.load(file, _StrictLoader)
    except OSError as error:
        raise InvalidSpec(f"{path}: {error.strerror}") from None
    except JSONDecodeError as error:
        raise InvalidSpec(f"{path}, line {error.lineno}: {describe_json_error(error)}") from None
    except (UnicodeDecodeError, yaml.reader.ReaderError) as error:
        raise InvalidSpec(f"{path}: not UTF-8 text ({error.reason}); save it as UTF-8") from None
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        raise InvalidSpec(f"{path}: {error}") from None
    if not isinstance(spec, dict):
        raise InvalidSpec(f"{path}: expected one experiment, with model, prompts and measures")
    return spec
