"""The limits on requests, and the parsing and formatting of byte sizes."""

from pydantic import ByteSize, TypeAdapter

CELLS = 1_000_000
NEW_TOKENS = 8192
SAMPLES = 1024
TOP_K = 1000
DECOMPOSED_TOKENS = 100
VECTOR_NESTING = 32
CONDITION_NESTING = 4
TEXT_CHARACTERS = 4_000_000
LABEL_CHARACTERS = 20_000
RESULT_ROWS = 50_000_000
EMBEDDING_BYTES = 4 * 2**30
SPEC_BYTES = 64 * 2**20
MAX_FILE_BYTES = 2**40
"""For an artifact, or a job's captures. A service has lower limits, which an admin sets."""
WAIT_SECONDS = 300
RETRY_SECONDS = 120
HANG_SECONDS = 30.0
LISTED_JOBS = 10_000

# The defaults for each user of a service. An admin can change them.
UNFINISHED_JOBS = 10_000
STORED_BYTES = 200 * 2**30
ARTIFACT_BYTES = 32 * 2**30
CAPTURE_BYTES = 32 * 2**30


def parse_size(value: float | str) -> int:
    """The byte count of a value such as `8e9` or `"8GiB"`. Raises `ValueError`."""
    text = value if isinstance(value, str) else f"{value:f}"
    return int(TypeAdapter(ByteSize).validate_python(text))


def format_size(byte_count: int) -> str:
    return ByteSize(byte_count).human_readable(separator=" ").replace(".0 ", " ")
