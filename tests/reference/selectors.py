"""Layers and positions as lists of indices."""

from fractions import Fraction

from tests.reference.prompts import as_list

_BANDS = {"all": (0, 100), "early": (0, 33), "workspace": (38, 92), "late": (92, 100)}


def select_layers(selector, n_layers, site="resid"):
    all_indices = range(n_layers)
    if site == "embed":
        return [0]
    if isinstance(selector, str):
        low, high = _BANDS[selector]
        return [
            layer for layer in all_indices if low <= Fraction(100 * layer, n_layers - 1) <= high
        ]
    if isinstance(selector, dict):
        return list(all_indices[selector.get("start") : selector.get("stop")])
    return sorted({all_indices[layer] for layer in as_list(selector)})


def select_positions(selector, prompt, length=0):
    """Ascending and each once, in a sequence of `length` tokens that starts with the prompt."""
    return sorted(set(select_positions_in_order(selector, prompt, length)))


def select_positions_in_order(selector, prompt, length=0):
    prompt_positions = range(len(prompt.ids))
    generated = range(len(prompt_positions), length)
    named = {
        **prompt.spans,
        "last": prompt_positions[-1:],
        "prompt": prompt_positions,
        "generated": generated,
        "all": [*prompt_positions, *generated],
    }
    positions = []
    for item in as_list(selector):
        if isinstance(item, int):
            positions.append(prompt_positions[item])
        elif isinstance(item, str):
            positions += named[item]
        elif "span" in item:
            positions.append(prompt.spans[item["span"]][0 if item["token"] == "first" else -1])
        else:
            positions += prompt_positions[item.get("start") : item.get("stop")]
    return positions
