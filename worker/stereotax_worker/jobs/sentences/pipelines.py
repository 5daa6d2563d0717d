"""An encoder loaded by sentence-transformers: a transformer, its pooling and any later modules."""

import json
from typing import Any

import torch
from torch import Tensor

from stereotax_schemas.errors import InvalidSpec
from stereotax_worker.models.checkpoints import Checkpoint
from stereotax_worker.models.pretrained import check_tokenizer, read_network


class PipelineEncoder:
    """Runs all of the checkpoint's modules except a final `Normalize`."""

    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype | str, name: str) -> None:
        from sentence_transformers import SentenceTransformer  # takes seconds to import

        _check_modules(checkpoint, name)
        self.pipeline: Any = SentenceTransformer(
            checkpoint.source,
            revision=checkpoint.commit,
            device="cpu",
            trust_remote_code=False,
            model_kwargs={"dtype": dtype, "ignore_mismatched_sizes": True},
        )
        if type(self.pipeline[-1]).__name__ == "Normalize":
            del self.pipeline[-1]
        self.network, self.tokenizer = self.pipeline[0].model, self.pipeline.tokenizer
        # sentence-transformers does not report weights that it ignores or initializes randomly.
        read_network(type(self.network), checkpoint, ("pooler.",), dtype="auto")
        check_tokenizer(self.tokenizer, name)
        self.width: int = self.pipeline.get_embedding_dimension()
        self.context: int = self.pipeline.max_seq_length
        self._prefix = self.pipeline.prompts.get(self.pipeline.default_prompt_name) or ""
        features = self.pipeline.preprocess(["text"], prompt=self._prefix or None)
        self._constant_features = {
            key: value for key, value in features.items() if not isinstance(value, Tensor)
        }
        self._has_token_types = "token_type_ids" in features

    def tokenize(self, texts: list[str], language: str | None) -> list[list[int]]:
        if language is not None:
            raise InvalidSpec("language: this model takes no language token; leave it out")
        return encode_texts(self.tokenizer, [self._prefix + text for text in texts])

    def embed_batch(self, token_ids: Tensor, mask: Tensor) -> Tensor:
        features = {"input_ids": token_ids, "attention_mask": mask, **self._constant_features}
        if self._has_token_types:
            features["token_type_ids"] = torch.zeros_like(token_ids)
        embeddings: Tensor = self.pipeline(features)["sentence_embedding"]
        return embeddings[:, : self.width]

    def compute_reference_embedding(self, text: str) -> Tensor:
        """Embed `text` with sentence-transformers' own `encode`."""
        embedding: Tensor = self.pipeline.encode(
            text, convert_to_tensor=True, show_progress_bar=False
        )
        return embedding


def encode_texts(tokenizer: Any, texts: list[str]) -> list[list[int]]:
    only_ids = {"return_attention_mask": False, "return_token_type_ids": False}
    return list(tokenizer(texts, truncation=False, verbose=False, **only_ids)["input_ids"])


def _check_modules(checkpoint: Checkpoint, name: str) -> None:
    modules_file = checkpoint.find_file("modules.json")
    assert modules_file
    classes = [module["type"] for module in json.loads(modules_file.read_bytes())]
    for class_path in classes:
        if not class_path.startswith("sentence_transformers."):
            raise InvalidSpec(
                f"model: {name} needs code of its own ({class_path}), which is never run; "
                "choose another"
            )
    config_file = checkpoint.find_file("config_sentence_transformers.json")
    kind = json.loads(config_file.read_bytes()).get("model_type") if config_file else None
    if kind not in (None, "SentenceTransformer") or not classes[0].endswith(".Transformer"):
        raise InvalidSpec(
            f"model: {name} is a {kind} that starts with {classes[0]}; choose a "
            "SentenceTransformer that pools a transformer's states into one vector"
        )
