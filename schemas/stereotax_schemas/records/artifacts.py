"""The record of a stored artifact."""

from datetime import datetime

from pydantic import BaseModel, ConfigDict, Field


class ArtifactInfo(BaseModel):
    """A safetensors file that was uploaded or captured."""

    model_config = ConfigDict(use_attribute_docstrings=True)

    id: str
    """The SHA-256 of the file."""
    owner: str
    stored_bytes: int
    written: datetime
    shared_with: list[str] = Field(default_factory=list)
    """The users who may read it. Only its owner sees this list."""
