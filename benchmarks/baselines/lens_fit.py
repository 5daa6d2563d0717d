"""Two baselines that fit a Jacobian lens on one prompt. Both replicate the prompt 8 times.

As a script, it reads a JSON task from standard input and saves the result to the path in argv[1].
That lets TransformerLens, which needs another version of transformers, have its own environment.
"""

import json
import sys
import time
from contextlib import ExitStack
from functools import partial

import numpy as np
import torch
from transformers import AutoTokenizer
from transformers.utils.logging import disable_progress_bar

REPLICA_COUNT = 8


def time_fit(fit):
    """The matrices, [layers, width, width], with the wall and CPU seconds that they took."""
    wall, cpu = time.perf_counter(), time.process_time()
    matrices = np.stack(list(fit()))
    return {
        "matrices": matrices,
        "wall": time.perf_counter() - wall,
        "cpu": time.process_time() - cpu,
    }


def create_autograd_fitter(causal_lm, model, text, layers, max_tokens, skip_first, **_):
    """One forward pass without logits, then a backward pass for every 8 output dimensions."""
    tokenizer, device = AutoTokenizer.from_pretrained(model), causal_lm.device
    decoder = causal_lm.requires_grad_(False).get_decoder()

    def fit():
        tokens, states = torch.tensor(tokenizer(text).input_ids[:max_tokens], device=device), []

        def record_state(module, args, output):
            states.append(output.requires_grad_())

        with ExitStack() as stack:
            for layer in [*layers, -1]:
                stack.enter_context(decoder.layers[layer].register_forward_hook(record_state))
            decoder(tokens.expand(REPLICA_COUNT, -1), use_cache=False)
        *sources, target = states
        blocks = []
        for one_hot in torch.eye(target.shape[-1], device=device).split(REPLICA_COUNT):
            output_gradient = torch.zeros_like(target)
            output_gradient[: len(one_hot), skip_first:-1] = one_hot[:, None]
            gradients = torch.autograd.grad(target, sources, output_gradient, retain_graph=True)
            means = [each[: len(one_hot), skip_first:-1].float().mean(1) for each in gradients]
            blocks.append(torch.stack(means))
        return torch.cat(blocks, dim=1).cpu().numpy()

    return fit


def create_transformer_lens_fitter(model, device, dtype, text, layers, max_tokens, skip_first):
    from transformer_lens.model_bridge import TransformerBridge
    from transformer_lens.tools.analysis.jacobian_lens import JacobianLens

    bridge = TransformerBridge.boot_transformers(model, device=device, dtype=getattr(torch, dtype))
    tokens = AutoTokenizer.from_pretrained(model)(text).input_ids
    bridge.cfg.default_prepend_bos = tokens[0] == bridge.tokenizer.bos_token_id
    fit = partial(
        JacobianLens.fit,
        bridge.eval(),
        [text],
        corpus="benchmark",
        source_layers=layers,
        dim_batch=REPLICA_COUNT,
        max_seq_len=max_tokens,
        skip_first_positions=skip_first,
        show_progress=False,
    )
    return lambda: [matrix.numpy() for _, matrix in sorted(fit().jacobians.items())]


if __name__ == "__main__":
    disable_progress_bar()
    np.savez(sys.argv[1], **time_fit(create_transformer_lens_fitter(**json.load(sys.stdin))))
