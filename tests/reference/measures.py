"""Each measure's rows for one cell.

A row with a rank also holds `all_logits`, so that a comparison can tell a near tie from a mistake.
A captured row holds its `value` in place of an index into an artifact.
"""

from tests.reference.lenses import decompose_state
from tests.reference.prompts import as_list, count_leading_whitespace, encode_single_token
from tests.reference.selectors import select_layers, select_positions
from tests.reference.vectors import VectorRequest


def answers(cell, spec, _continuation):
    for name, ids in cell.prompt.answers.items():
        logits = cell.run(ids)[0].logits[len(cell.prompt.ids) - 1 :]
        first = count_leading_whitespace(cell.model.tokenizer, ids)
        only_first = spec.get("tokens") == "first"
        scored = [first] if only_first else range(len(ids))
        logprobs = [float(logits[i].log_softmax(-1)[ids[i]]) for i in scored]
        yield {
            "answer": name,
            "token_ids": [ids[i] for i in scored],
            "token_logprobs": logprobs,
            "logprob": sum(logprobs),
            "token_is_space": [cell.model.tokenizer.decode([ids[i]]).isspace() for i in scored],
            **({"forced_ids": ids[:first]} if only_first else {}),
            **_get_rank_columns(logits[first], ids[first]),
        }


def _iter_states(cell, spec, continuation):
    """Each location that a measure reads, its request, and its state or the `vector` instead."""
    output, site = cell.run(continuation)[0], spec.get("site", "resid")
    selector, columns = spec.get("positions", "last"), list(range(cell.model.widths[site]))
    for layer in cell.vectors.layers(spec.get("layers", "all"), site, [spec], cell.prompt):
        for position in select_positions(selector, cell.prompt, len(output.logits)):
            request = VectorRequest(cell.prompt, site, columns, selector, position)
            state = output.states[site, layer][position]
            if "vector" in spec:
                state = cell.vectors.evaluate(spec["vector"], layer, request)
            yield {"layer": layer, "position": position}, request, state


def lens(cell, spec, continuation):
    tokenizer = cell.model.tokenizer
    tracked = {
        encode_single_token(tokenizer, t) for t in cell.prompt.resolve_list(spec.get("tokens", []))
    }
    for location, _, state in _iter_states(cell, spec, continuation):
        logits = cell.vectors.lens(spec).logits(state, location["layer"])
        top = logits.topk(spec.get("top_k", 10)).indices.tolist()
        for token in sorted({*top, *tracked}, key=lambda t, logits=logits: -logits[t]):
            yield {
                **location,
                "token": tokenizer.decode([token]),
                "token_id": token,
                "tracked": token in tracked,
                "logprob": float(logits.log_softmax(-1)[token]),
                **_get_rank_columns(logits, token),
            }


def probe(cell, spec, continuation):
    for location, request, state in _iter_states(cell, spec, continuation):
        for name, vector in _iter_named_vectors(as_list(spec["vectors"]), cell.prompt):
            vector = cell.vectors.evaluate(vector, location["layer"], request)
            cosine = state @ vector / (state.norm() * vector.norm())
            yield {
                **location,
                "vector": name,
                "dot": float(state @ vector),
                "cosine": float(cosine),
            }


def _iter_named_vectors(vectors, prompt):
    for index, vector in enumerate(vectors):
        if isinstance(vector, str):
            yield vector, vector
        elif "var" not in vector:
            yield str(index), vector
        elif isinstance(value := prompt.resolve_variable(vector), list):
            yield from ((f"{vector['var']}[{i}]", item) for i, item in enumerate(value))
        else:
            yield vector["var"], value


def decompose(cell, spec, continuation):
    for location, _, state in _iter_states(cell, spec, continuation):
        atoms = cell.vectors.lens(spec).directions(location["layer"]).double().numpy()
        tokens, weights, explained = decompose_state(
            state.double().numpy(), atoms, spec.get("k", 25)
        )
        for token, coefficient in zip(tokens, weights, strict=True):
            if coefficient > 0:
                yield {
                    **location,
                    "token": cell.model.tokenizer.decode([token]),
                    "token_id": token,
                    "coefficient": coefficient,
                    "explained": explained,
                }


def generate(cell, spec, sampled_ids=None):
    """One sample's row. It is greedy, or follows `sampled_ids`."""
    ids, text, finish = [], "", "length"
    while len(ids) < spec.get("max_new_tokens", 16) and finish == "length":
        ids.append(
            int(
                cell.run(ids)[0].logits[-1].argmax()
                if sampled_ids is None
                else sampled_ids[len(ids)]
            )
        )
        if ids[-1] in cell.model.eos and not spec.get("ignore_eos"):
            finish = "eos"
            break
        text = cell.model.tokenizer.decode(ids)
        if stop_offsets := [
            text.index(stop) for stop in as_list(spec.get("stop", [])) if stop in text
        ]:
            text, finish = text[: min(stop_offsets)], "stop"
    return {"text": text, "token_ids": ids, "finish": finish}


def loss(cell, _spec, _continuation):
    logprobs, ids = cell.run()[0].logits.log_softmax(-1), cell.prompt.ids
    losses = [-float(logprobs[position, token]) for position, token in enumerate(ids[1:])]
    yield {"nll": sum(losses) / len(losses), "n_tokens": len(losses)}


def kl(cell, spec, continuation):
    edited = cell.run(continuation)[0].logits
    clean = cell.vectors.run_clean((*cell.prompt.ids, *continuation)).logits
    for position in select_positions(spec.get("positions", "last"), cell.prompt, len(clean)):
        p, q = clean[position].log_softmax(-1), edited[position].log_softmax(-1)
        yield {"position": position, "kl": float((p.exp() * (p - q)).sum())}


def attention(cell, spec, continuation):
    output = cell.run(continuation)[0]
    queries = select_positions(spec.get("queries", "last"), cell.prompt, len(output.logits))
    keys = select_positions(spec["keys"], cell.prompt, len(output.logits))
    for layer in select_layers(spec.get("layers", "all"), cell.model.n_layers):
        for head, weights in enumerate(output.attention[layer]):
            weight = float(weights[queries][:, keys].sum(1).mean())
            yield {"layer": layer, "head": head, "weight": weight}


def edit_size(cell, _spec, continuation):
    return cell.run(continuation)[1]


def capture(cell, spec, continuation):
    """One row for each state; `reduce_states` aggregates them."""
    for location, _, state in _iter_states(cell, spec, continuation):
        yield {**location, "value": state}


def reduce_states(rows, reduction):
    for layer in sorted({row["layer"] for row in rows}):
        states = [row["value"] for row in rows if row["layer"] == layer]
        value = (
            sum(states) / len(states) if reduction == "mean" else sum(h.outer(h) for h in states)
        )
        yield {"layer": layer, "n_tokens": len(states), "value": value}


def _get_rank_columns(logits, token):
    rank = 1 + int((logits > logits[token]).sum())
    return {"logit": float(logits[token]), "rank": rank, "all_logits": logits}
