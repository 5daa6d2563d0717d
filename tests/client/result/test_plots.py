"""The figures that `Result.plot` chooses."""

import numpy as np
import pytest
import scipy.stats

import stereotax as sx
from tests.client.result.conftest import NOISE, PROMPTS, SPECIAL_TEXT


def average_delta_margins(result, *by):
    margins = result.margin("target", "source", baseline="clean")
    return margins.groupby(list(by))["delta_margin"].mean()


def get_curves(figure):
    return [line for line in figure.axes[0].lines if line.get_marker() != "None"]


def test_a_dose_curve_has_a_line_for_each_series(run):
    result = run(
        sx.sweep(lambda b, d: sx.Steer(layers=b, strength=d, vector=NOISE), b=[0, 2], d=[0.1, 1, 8])
    )
    figure, expected = result.plot(), average_delta_margins(result, "b", "d")
    assert figure.axes[0].get_xscale() == "log"
    assert [text.get_text() for text in figure.axes[0].get_legend().texts] == ["b=0", "b=2"]
    for line, block in zip(get_curves(figure), (0, 2), strict=True):
        assert list(line.get_xdata()) == [0.1, 1, 8]
        assert line.get_ydata() == pytest.approx(expected[block].to_numpy())


@pytest.mark.parametrize(
    ("axis", "edit"),
    [
        ("head", lambda b, i: sx.LesionSet(heads=[(b, i)], fill="zero")),
        ("head", lambda b, i: sx.Steer(layers=b, site="heads", heads=i, vector=NOISE)),
        ("position", lambda b, i: sx.ComposedPatch(layers=b, positions=i, vector=NOISE)),
    ],
)
def test_a_heatmap_has_ascending_layers_for_any_sweep_order(run, axis, edit):
    result = run(sx.sweep(edit, i=[3, 0, 1], b=[2, 0]))
    ax = result.plot().axes[0]
    assert (ax.get_xlabel(), ax.get_ylabel(), ax.images[0].origin) == (axis, "layer", "lower")
    expected = average_delta_margins(result, "b", "i").to_numpy().reshape(2, 3)
    assert np.asarray(ax.images[0].get_array()) == pytest.approx(expected)
    flipped = result.plot(x="b", y="i").axes[0].images[0].get_array()
    assert np.asarray(flipped) == pytest.approx(expected.T)


def test_a_window_is_plotted_at_its_center(run):
    result = run(sx.sweep(lambda s: sx.KnockoutWindow(layers=[s, s + 1], keys="it"), s=range(3)))
    (line,) = get_curves(result.plot(answer="source", baseline=None))
    scores = result["answers"].query("answer == 'source'").groupby("s")["logprob"].mean()
    assert list(line.get_xdata()) == [0.5, 1.5, 2.5]
    assert line.get_ydata() == pytest.approx(scores.to_numpy())


def test_windows_truncated_by_the_models_depth_stay_in_their_sweep(run):
    def create_knockout(at):
        return sx.KnockoutWindow(layers=range(max(at - 1, 0), min(at + 2, 4)), keys="it")

    (line,) = get_curves(run(sx.sweep(create_knockout, at=range(4))).plot())
    assert list(line.get_xdata()) == [0, 1, 2, 3]


def test_negative_positions_are_plotted_at_their_tokens(run):
    patches = sx.sweep(
        lambda b, at: sx.ComposedPatch(layers=b, positions=at, vector=NOISE),
        b=[0, 1],
        at=[-1, 1, -2],
    )
    result = run(patches, prompts=PROMPTS[:1])
    ax = result.plot().axes[0]
    assert [label.get_text() for label in ax.get_xticklabels()] == ["t", "␣the", "␣city"]
    expected = average_delta_margins(result, "b", "at").unstack()[[1, -2, -1]].to_numpy()
    assert np.asarray(ax.images[0].get_array()) == pytest.approx(expected)


def test_a_figure_title_states_what_is_averaged_and_omitted(run):
    def steer(low):
        return sx.Steer(layers=1, strength=low, vector=NOISE)

    def get_title(**choices):
        return " ".join(result.plot(**choices).axes[0].get_title().split())

    one = sx.sweep(steer, name="one", prompts=["=one"], low=[0, 1, 2])
    result = run([*one, *sx.sweep(lambda other: steer(other), other=[3, 4, 5])])
    assert "mean of 1 to 2 prompts, 95% intervals; the prompts differ" in get_title()
    assert get_title(x="low") == "change from clean; 3 of 7 conditions not shown"
    assert get_title(x="other", baseline=None).startswith("dashed: clean; mean of 2 prompts")
    (line,) = get_curves(result.plot(x="low", prompt="=one", baseline="one:low=0"))
    assert (line.get_xdata()[0], line.get_ydata()[0]) == (0, 0)
    crowded_figure = run(sx.sweep(steer, low=range(1, 21)), [sx.EditSize()]).plot()
    assert len(get_curves(crowded_figure)) == 14 and "14 of 20 lines" in " ".join(
        crowded_figure.axes[0].get_title().split()
    )


def test_conditions_outside_a_sweep_are_effects_with_intervals(run):
    edits = {
        "a": sx.Steer(layers=1, vector=NOISE),
        SPECIAL_TEXT: sx.KnockoutWindow(layers=1, keys=0),
    }
    result = run([sx.Condition(name=name, edits=[edit]) for name, edit in edits.items()])
    figure = result.plot()
    assert get_curves(figure)[0].get_xdata() == pytest.approx(
        average_delta_margins(result, "condition")[list(edits)].to_numpy()
    )
    deltas = result.margin("target", "source", "clean").query("condition == 'a'")["delta_margin"]
    expected = scipy.stats.t.interval(0.95, len(deltas) - 1, deltas.mean(), 2.5 * deltas.sem())
    assert figure.axes[0].collections[0].get_segments()[0][:, 0] == pytest.approx(expected)
    assert figure._repr_png_().startswith(b"\x89PNG")


def test_every_measure_by_layer_has_its_figure(run):
    generated = {"positions": "all", "continuation": "generate"}
    measures = [
        sx.Generate(max_new_tokens=2),
        sx.LensReadout(tokens=["cat"], **generated),
        sx.Attention(keys="it"),
        sx.Probe(vectors=["v", sx.TokenDirection(token="cat")]),
        sx.Decompose(k=3),
        sx.EditSize(),
        sx.KL(positions="all"),
        sx.Loss(),
    ]
    steered = sx.Condition(name="s", edits=[sx.Steer(layers=[1, 2], vector="v")])
    result = run([steered], measures, vectors={"v": NOISE})
    for measure in measures[1:]:
        assert result.plot(measure.kind)._repr_png_()
    cell = {"prompt": "=one", "condition": "s"}
    rows = result["lens"].query("prompt == '=one' and condition == 's'")
    top = np.exp(rows.groupby(["layer", "position"])["logprob"].max()).to_numpy().reshape(4, -1)
    assert np.asarray(result.plot(**cell).axes[0].images[0].get_array()) == pytest.approx(top)
    ranks = rows[rows["tracked"] & (rows["position"] == rows["position"].max())]["rank"]
    assert list(get_curves(result.plot(kind="ranks", **cell))[0].get_ydata()) == list(ranks)


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        ({"table": "generate"}, 'table: "generate" is not available'),
        ({"promt": "a"}, 'did you mean "prompt"'),
        ({"prompt": "one"}, 'did you mean "=one"'),
        ({"margin": "target"}, "expected two answers"),
        ({"kind": "heatmap"}, 'make "effects"'),
        ({"margin": ("source", "target"), "answer": "source"}, "give one of them"),
    ],
)
def test_an_invalid_plot_option_is_refused(run, choices, message):
    result = run(measures=[sx.Answers(), sx.Generate(max_new_tokens=1)])
    with pytest.raises(sx.InvalidSpec, match=message):
        result.plot(**choices)
