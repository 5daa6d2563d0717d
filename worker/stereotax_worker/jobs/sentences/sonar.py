"""SONAR, as ported to the M2M100 classes: a mean-pooled encoder, and a decoder of its vectors."""

from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, M2M100ForConditionalGeneration
from transformers.modeling_outputs import BaseModelOutput
from transformers.models.m2m_100.modeling_m2m_100 import M2M100Encoder

from stereotax_schemas.errors import InvalidSpec, suggest_name
from stereotax_worker.jobs.sentences.model import DecodedText
from stereotax_worker.jobs.sentences.pipelines import encode_texts
from stereotax_worker.models.checkpoints import Checkpoint
from stereotax_worker.models.pretrained import read_network, read_tokenizer

_DEFAULT_LANGUAGE = "eng_Latn"


class _SonarComponent:
    def __init__(self, model_class: Any, checkpoint: Checkpoint, dtype: torch.dtype | str) -> None:
        self.tokenizer = read_tokenizer(checkpoint)
        # The decoder's class also has an encoder, which is never run.
        self.network = read_network(model_class, checkpoint, ("model.encoder.",), dtype=dtype)
        self.width: int = self.network.config.d_model
        self.context: int = self.network.config.max_position_embeddings
        self._language_ids = {
            token: token_id
            for token, token_id in self.tokenizer.get_added_vocab().items()
            if not token.startswith("<")
        }

    def get_language_id(self, language: str | None, path: str) -> int:
        language = language or _DEFAULT_LANGUAGE
        if language not in self._language_ids:
            hint = suggest_name(language, self._language_ids)
            raise InvalidSpec(f'{path}: the model has no language "{language:.60}"; {hint}')
        return int(self._language_ids[language])


class SonarEncoder(_SonarComponent):
    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype | str) -> None:
        super().__init__(M2M100Encoder, checkpoint, dtype)

    def tokenize(self, texts: list[str], language: str | None) -> list[list[int]]:
        self.get_language_id(language, "language")  # refuses an unknown language
        self.tokenizer.src_lang = language or _DEFAULT_LANGUAGE
        return encode_texts(self.tokenizer, texts)

    def embed_batch(self, token_ids: Tensor, mask: Tensor) -> Tensor:
        states: Tensor = self.network(input_ids=token_ids, attention_mask=mask).last_hidden_state
        return (states.float() * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


class SonarDecoder(_SonarComponent):
    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype | str) -> None:
        super().__init__(M2M100ForConditionalGeneration, checkpoint, dtype)
        self.network.model.encoder.layers = torch.nn.ModuleList()  # frees their unused weights
        config = self.network.config
        # Replaces the checkpoint's generation config, which may sample or apply penalties.
        self.network.generation_config = GenerationConfig(
            decoder_start_token_id=config.decoder_start_token_id,
            eos_token_id=config.eos_token_id,
            pad_token_id=config.pad_token_id,
        )

    def decode(
        self, vectors: Tensor, language: int, max_new_tokens: int, beams: int
    ) -> list[DecodedText]:
        # Created for each call, since beam search mutates it.
        encoded = BaseModelOutput(last_hidden_state=vectors[:, None].to(self.network.dtype))
        sequences = self.network.generate(
            encoder_outputs=encoded,
            forced_bos_token_id=language,
            max_new_tokens=1 + max_new_tokens,
            num_beams=beams,
        )[:, 2:].tolist()  # without the start and language tokens
        eos_id = self.network.config.eos_token_id
        # Unknown and language tokens stay in the text, since dropping them would hide errors.
        return [
            (
                self.tokenizer.decode(ids[: ids.index(eos_id)] if eos_id in ids else ids),
                eos_id in ids,
            )
            for ids in sequences
        ]
