"""Trains a small bottleneck autoencoder, in SONAR's model classes, on the analogy templates.

python examples/train_autoencoder.py out/autoencoder

It reads every word of the battery, but no sentence about the nouns and verb of a test sentence.
"""

import argparse
import json
import time
from itertools import chain, combinations, islice
from pathlib import Path
from random import Random

import torch
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import M2M100Config, M2M100ForConditionalGeneration, NllbTokenizer
from transformers.utils.logging import disable_progress_bar

from stereotax_data.clauses import FIELDS, clauses, draw, words

LANGUAGE = "eng_Latn"
BATCH_SIZE = 64


def generate_sentences(seed):
    """An infinite stream that excludes the test sentences of every transformation and pair."""
    tests = chain(combinations(FIELDS, 1), combinations(FIELDS, 2))
    held_out = {get_content_words(clause) for names in tests for clause in clauses(names, "test")}
    rng = Random(seed)
    while True:
        clause = draw(rng, words("train", "test"))
        if get_content_words(clause) not in held_out:
            yield clause.changed(*(name for name in FIELDS if rng.random() < 0.4)).text


def get_content_words(clause):
    return frozenset({clause.agent, clause.patient, clause.verb})


def train_tokenizer(texts):
    """Each word form of the templates is one token; other words are split into subwords."""
    backend = Tokenizer(models.BPE())
    steps = [pre_tokenizers.Metaspace(), pre_tokenizers.Punctuation()]
    backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    special = ["<s>", "<pad>", "</s>", "<unk>"]
    backend.train_from_iterator(
        texts, trainers.BpeTrainer(special_tokens=special, show_progress=False)
    )
    trained = json.loads(backend.to_str())["model"]
    merges = [tuple(merge) for merge in trained["merges"]]
    return NllbTokenizer(
        trained["vocab"], merges, src_lang=LANGUAGE, extra_special_tokens=[LANGUAGE]
    )


def create_model(tokenizer, width):
    shape = {"layers": 2, "attention_heads": 4, "ffn_dim": 2 * width, "layerdrop": 0.0}
    config = M2M100Config(
        vocab_size=len(tokenizer),
        d_model=width,
        max_position_embeddings=64,
        dropout=0.0,
        attention_dropout=0.0,
        init_std=width**-0.5 / 2,
        **{
            f"{side}_{key}": value
            for side in ("encoder", "decoder")
            for key, value in shape.items()
        },
    )
    return M2M100ForConditionalGeneration(config)


def train_model(model, tokenizer, stream, steps):
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.98), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 3e-3, total_steps=steps, pct_start=0.1, cycle_momentum=False
    )
    for step in range(1, steps + 1):
        batch = tokenizer(list(islice(stream, BATCH_SIZE)), padding=True, return_tensors="pt")
        mask = batch.attention_mask[..., None]
        states = model.get_encoder()(**batch).last_hidden_state
        bottleneck = (states * mask).sum(1, keepdim=True) / mask.sum(1, keepdim=True)
        labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
        loss = model(encoder_outputs=(bottleneck,), labels=labels, use_cache=False).loss
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        if step % 100 == 0:
            print(f"step {step}: loss {loss:.4f}, {time.process_time():.0f} CPU s", flush=True)


def save_model(model, tokenizer, directory):
    """Save two directories, like SONAR's two repositories. Returns the name to load them by."""
    disable_progress_bar()
    for name, part in (("encoder", model.get_encoder()), ("decoder", model)):
        part.save_pretrained(directory / name)
        tokenizer.save_pretrained(directory / name)
    return f"{directory / 'encoder'}+{directory / 'decoder'}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    arguments.directory.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(arguments.seed)
    stream = generate_sentences(arguments.seed)
    tokenizer = train_tokenizer(islice(stream, 10_000))
    model = create_model(tokenizer, arguments.width)
    train_model(model, tokenizer, stream, arguments.steps)
    name = save_model(model, tokenizer, arguments.directory)
    print(f"stereotax study analogy --model {name} --out {arguments.directory / 'analogy'}")


if __name__ == "__main__":
    main()
