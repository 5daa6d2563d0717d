"""Figures show the table's values, and draw text literally."""

from io import BytesIO

import numpy as np
import pandas as pd
import pytest

from stereotax import InvalidSpec, plots
from stereotax.plots.text import format_label

DATA = pd.DataFrame({"x": [2, 1, 1], "y": [-1.0, 3, 2], "kind": ["b", "b", "a"]})
DATA = DATA.assign(low=DATA["y"] - 1, high=DATA["y"] + 2)


def get_texts(labels):
    return [label.get_text() for label in labels]


def test_lines_run_along_x_for_each_hue():
    (ax,) = plots.lines(DATA, "x", "y", hue="kind", low="low", high="high").axes
    assert [line.get_xydata().tolist() for line in ax.lines] == [[[1, 3], [2, -1]], [[1, 2]]]
    assert get_texts(ax.get_legend().get_texts()) == ["b", "a"]


def test_the_common_options_set_the_labels_and_hide_the_legend():
    options = {"title": "T", "xlabel": "X", "ylabel": "Y", "legend": False}
    (ax,) = plots.lines(DATA, "x", "y", hue="kind", **options).axes
    assert (ax.get_title(), ax.get_xlabel(), ax.get_ylabel()) == ("T", "X", "Y")
    assert ax.get_legend() is None


def test_a_diverging_heatmap_is_centred_on_zero_and_masks_missing_cells():
    ax = plots.heatmap(DATA, "x", "kind", "y", diverging=True, text="y").axes[0]
    (image,) = ax.images
    np.testing.assert_equal(image.get_array().filled(np.nan), [[3, -1], [2, np.nan]])
    assert image.get_clim() == (-3, 3) and get_texts(ax.get_yticklabels()) == ["b", "a"]
    assert get_texts(ax.texts) == ["−1", "3", "2"]


def test_intervals_and_stacked_bars_lie_in_their_labels_rows():
    figure, (left, right) = plots.panels(2)
    assert plots.intervals(DATA[1:], "kind", "y", ax=left) is figure
    segments = [segment.tolist() for segment in left.collections[0].get_segments()]
    assert segments == [[[2, 0], [5, 0]], [[1, 1], [4, 1]]]
    plots.bars(DATA, "x", "high", hue="kind", stacked=True, ax=right)
    bars = [(bar.get_center()[1], bar.get_x(), bar.get_width()) for bar in right.patches]
    assert bars == [(0, 0, 1), (1, 0, 5), (1, 5, 4)]


def test_invalid_tables_are_rejected():
    with pytest.raises(InvalidSpec, match="several rows have"):
        plots.lines(DATA, "x", "y")
    with pytest.raises(InvalidSpec, match="log axis"):
        plots.lines(DATA, "x", "y", hue="kind", logy=True)
    with pytest.raises(InvalidSpec, match='did you mean "kind"'):
        plots.bars(DATA, "kinds", "y")


def test_spaces_breaks_and_characters_without_a_font_are_visible():
    assert format_label("  a b\n\t\x00\U000f0000 ") == "␣␣a b↵⇥\\x00\\U000f0000␣"


@pytest.mark.filterwarnings("error")
def test_tokens_are_not_markup_and_every_glyph_is_drawn():
    tokens = ["$\\nothing$", "_hidden", "Москва", "東京"]
    data = pd.DataFrame({"$_$": tokens, "x": range(4)})
    figure, axes = plots.panels(2)
    plots.scatter(data, "x", "x", hue="$_$", text="$_$", title=tokens[0], ax=axes[0])
    plots.heatmap(data, "x", "$_$", "x", text="$_$", xnames="$_$", ax=axes[1])
    figure.savefig(BytesIO(), format="png", dpi=30)
    assert get_texts(axes[0].get_legend().get_texts())[:3] == tokens[:3]
