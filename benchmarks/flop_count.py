"""The minimum floating-point operations of each sweep, counted without the engine.

A state is one block's output at one position. It counts once if a result depends on it, however
many cells share it. Norms, activations, softmaxes and edits are not counted. The count divided by
the matrix rate is the sweep's floor: the least time that its arithmetic could take.
"""

import time
from os.path import commonprefix

import torch

from benchmarks.sweeps import REFERENCE_TEXTS
from stereotax_worker.models.onednn import PackedLinear


@torch.inference_mode()
def measure_matrix_rate(model, kernels):
    """FLOP/s of a block's widest matrix product, at the best of several batch sizes."""
    weight = model.model.layers[0].mlp.up_proj.weight
    linear = PackedLinear(weight, None) if kernels == "onednn" else lambda x: x @ weight.T
    rates = []
    for row_count in (8192, 32768) if weight.is_cuda else (256, 1024, 2048):
        inputs = torch.randn(row_count, weight.shape[1]).to(weight)
        for _ in range(5):
            start = time.perf_counter()
            for _ in range(10):
                output = linear(inputs)
            output[0, 0].item()  # waits for the device
            rates.append(20 * row_count * weight.numel() / (time.perf_counter() - start))
    return max(rates)


def _list_prefix_positions(sequences):
    """The last position of each distinct prefix of `sequences`."""
    sequences = sorted(map(list, sequences))
    common_lengths = map(len, map(commonprefix, zip([[], *sequences], sequences, strict=False)))
    return [
        position
        for start, sequence in zip(common_lengths, sequences, strict=True)
        for position in range(start, len(sequence))
    ]


class MinimumFlops:
    def __init__(self, model, tokenizer):
        blocks, self._tokenizer = model.model.layers, tokenizer
        self._layer_count = len(blocks)
        self._block_flops = 2 * sum(weight.numel() for weight in blocks[0].parameters())
        self._flops_per_key = 4 * blocks[0].self_attn.o_proj.in_features
        self._logit_flops = 2 * model.lm_head.weight.numel()

    def count(self, name, sweep, results):
        """`results` are the sweep's own: generations share states while their tokens agree."""
        return getattr(self, f"_count_{name}")(sweep, self._tokenize(sweep.texts), results)

    def _count_steer(self, sweep, prompts, _):
        return self._count_last_token_edits(prompts, [sweep.layers[0] + 1] * len(sweep.conditions))

    _count_prefix = _count_steer

    def _count_knockout(self, sweep, prompts, _):
        return self._count_last_token_edits(prompts, [window.start for window in sweep.conditions])

    def _count_patch(self, sweep, prompts, _):
        donors = self._tokenize(sweep.donors)
        total = self._count_states(_list_prefix_positions(prompts + donors), self._layer_count)
        for ids, donor in zip(prompts, donors, strict=True):
            common_length, last = len(commonprefix([ids, donor])), len(ids) - 1  # noqa: RUF071
            for layer, position in sweep.conditions:
                layers_above = self._layer_count - 1 - layer
                if position >= common_length and (layers_above or position == last):
                    total += self._count_states(range(position, last), max(layers_above - 1, 0))
                    total += self._count_states([last], layers_above) + self._logit_flops
        return total

    def _count_heads(self, sweep, prompts, _):
        inputs = [ids[:-1] for ids in prompts]
        clean_positions = _list_prefix_positions(self._tokenize(REFERENCE_TEXTS) + inputs)
        total = self._count_states(clean_positions, self._layer_count - 1)
        positions = _list_prefix_positions(inputs)
        for layer, _ in sweep.conditions:
            total += self._count_states(positions, self._layer_count - layer)
            total += len(positions) * self._logit_flops
        return total

    def _count_compose(self, sweep, prompts, results):
        clean_layers = sweep.layers[-1] + 1
        edited_layers = len(sweep.conditions) * (self._layer_count - clean_layers)
        total = self._count_prefill(prompts, clean_layers + edited_layers)
        return total + self._count_decode(prompts, results, sweep.layers[0] + 1)

    def _count_generate(self, sweep, prompts, results):
        total = self._count_prefill(prompts, self._layer_count)
        return total + self._count_decode(prompts, results, 0)

    def _count_lens(self, sweep, prompts, _):
        total = self._count_prefill(prompts, self._layer_count)
        return total + len(prompts) * self._layer_count * self._logit_flops

    def _count_last_token_edits(self, prompts, fork_layers):
        """`fork_layers` has each condition's first block whose last state is not the clean one."""
        block_count = max(fork_layers) + sum(self._layer_count - layer for layer in fork_layers)
        total = self._count_prefill(prompts, block_count)
        return total + len(prompts) * len(fork_layers) * self._logit_flops

    def _count_prefill(self, prompts, last_token_block_count):
        """Tokens before the last need no output of the last block."""
        positions = _list_prefix_positions(ids[:-1] for ids in prompts)
        total = self._count_states(positions, self._layer_count - 1)
        return total + self._count_states([len(ids) - 1 for ids in prompts], last_token_block_count)

    def _count_decode(self, prompts, results, unedited_layers):
        """In the first `unedited_layers` blocks, a prompt's cells share their common tokens."""
        total = results.size * self._logit_flops
        generations = results.reshape(len(prompts), -1, results.shape[1])
        for ids, cells in zip(prompts, generations, strict=True):
            inputs = cells[:, :-1]
            shared_positions = [len(ids) + step for step in _list_prefix_positions(inputs)]
            total += self._count_states(shared_positions, unedited_layers)
            positions = range(len(ids), len(ids) + inputs.shape[1])
            edited_layers = self._layer_count - unedited_layers
            total += len(inputs) * self._count_states(positions, edited_layers)
        return total

    def _count_states(self, positions, block_count):
        key_count = sum(positions) + len(positions)
        return block_count * (len(positions) * self._block_flops + key_count * self._flops_per_key)

    def _tokenize(self, texts):
        return self._tokenizer(list(texts)).input_ids
