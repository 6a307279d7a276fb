"""The data that each plot draws, against its inputs."""

import itertools

import matplotlib as mpl
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from IPython.core.formatters import DisplayFormatter
from matplotlib.collections import PathCollection
from matplotlib.text import Text
from scipy.special import softmax
from scipy.stats import dirichlet
from sklearn.calibration import calibration_curve

from holistic_jax import ContextModel, DirichletMixture, HolisticError, collect_reports, plots
from holistic_jax.data.synthetic import synthetic_scenes
from holistic_jax.plots.drawing import MAX_LABEL_LENGTH, format_label
from holistic_jax.plots.explanation import GRID_SIZE, compute_local_smns
from holistic_jax.plots.simplex import CORNERS

MARKUP_NAMES = ["$x^$", "<b>x", "_x", r"\$ 100%"]
LONG_NAMES = [f"a concept with a name that goes on and on, number {i}" for i in range(371)]
SMALL_SETTINGS = {"size": 64, "gaussians": 8, "max_patches": 4000}
IMAGES = synthetic_scenes(per_class=6, size=(64, 64))[0][:24]
LABELS = np.repeat(MARKUP_NAMES, 6)
IMAGE = synthetic_scenes(per_class=1, seed=1, size=(64, 64))[0][0]


@pytest.fixture(scope="module")
def fast_model():
    return ContextModel("fast", **SMALL_SETTINGS).fit(IMAGES, LABELS)


@pytest.fixture(scope="module")
def hcm_model():
    return ContextModel("hcm", **SMALL_SETTINGS, dirichlets=6, subsets=20).fit(IMAGES, LABELS)


@pytest.fixture(scope="module")
def two_region_model(fast_model):
    """Two regions, and integer classes over the concepts of `fast_model`."""
    return ContextModel("fast", regions=2).fit(
        IMAGES, np.repeat([7, 10], 12), appearance=fast_model
    )


@pytest.fixture(params=["fast_model", "hcm_model", "two_region_model"])
def model(request):
    return request.getfixturevalue(request.param)


def get_bars(axes):
    names = [label.get_text() for label in axes.get_yticklabels()]
    return names, np.array([bar.get_width() for bar in axes.patches])


def render_texts(figure):
    """Render the figure, which fails if a label is parsed as mathtext, and return its texts."""
    figure.draw_without_rendering()
    return {text.get_text() for text in figure.findobj(Text) if text.get_visible()}


def to_barycentric(xy):
    """Convert points of the triangle to probabilities."""
    return np.linalg.solve(np.c_[CORNERS, np.ones(3)].T, np.c_[xy, np.ones(len(xy))].T).T


def get_points(axes):
    (scatter,) = (
        collection for collection in axes.collections if isinstance(collection, PathCollection)
    )
    return to_barycentric(np.asarray(scatter.get_offsets()))


def assert_density(axes, weights, alpha):
    mesh = axes.collections[0]
    grid = to_barycentric(np.c_[mesh._triangulation.x, mesh._triangulation.y])
    density = sum(w * dirichlet(a).pdf(grid.T) for w, a in zip(weights, alpha, strict=True))
    visible = density > 1e-6
    assert visible.any()
    np.testing.assert_allclose(mesh.get_array()[visible], np.log(density[visible]), atol=0.02)


def test_bars_are_the_smn_and_the_cmn(model, monkeypatch):
    monkeypatch.setattr("holistic_jax.plots.explanation.AGREEMENT_TOLERANCE", -1)
    images = [IMAGE, IMAGES[-1]]
    rows = np.reshape(plots.plot_multinomials(model, images).axes, (2, 3))
    layers = (model.concepts_, model.smn(images)), (model.classes_, model.cmn(images))
    for index, (image_axes, *panels) in enumerate(rows):
        np.testing.assert_array_equal(image_axes.images[0].get_array(), images[index])
        for panel, (names, probabilities) in zip(panels, layers, strict=True):
            expected = dict(zip(map(str, names), probabilities[index], strict=True))
            labels, widths = get_bars(panel)
            assert dict(zip(labels, widths, strict=True)) == pytest.approx(expected, abs=1e-5)
            assert np.all(np.diff(widths) <= 0)


def test_layers_that_agree_share_one_chart(fast_model, two_region_model):
    differences = np.abs(fast_model.smn(IMAGES) - fast_model.cmn(IMAGES)).max(1)
    image = IMAGES[differences.argmin()]
    _, chart = plots.plot_multinomials(fast_model, [image]).axes
    np.testing.assert_allclose(
        get_bars(chart)[1], np.sort(fast_model.cmn([image])[0])[::-1], atol=1e-5
    )
    assert len(plots.plot_multinomials(two_region_model, [image]).axes) == 3


def test_explanation_maps_the_most_probable_concepts(model):
    figure = plots.plot_explanation(model, IMAGE)
    ranked = model.concepts_[np.argsort(-model.smn([IMAGE])[0])].tolist()
    maps = [axes for axes in figure.axes if len(axes.images) == 2]
    assert [axes.get_title() for axes in maps] == ranked
    np.testing.assert_allclose(sum(axes.images[1].get_array() for axes in maps), 1, atol=1e-4)
    assert set(MARKUP_NAMES) <= render_texts(figure)


def test_concept_map_localises_concepts(fast_model):
    image = np.hstack([IMAGES[0][:, :32], IMAGES[18][:, 32:]])
    figure = plots.plot_concept_map(fast_model, image, [LABELS[0], LABELS[18]])
    left, right = (axes.images[1].get_array() for axes in figure.axes[:2])
    assert left[:, : GRID_SIZE // 2].mean() > left[:, GRID_SIZE // 2 :].mean()
    assert right[:, : GRID_SIZE // 2].mean() < right[:, GRID_SIZE // 2 :].mean()


def test_local_smns_match_nearby_patches():
    positions = np.random.default_rng(0).random((2000, 2))
    in_top_right = (positions[:, 0] < 0.5) & (positions[:, 1] > 0.5)
    maps = compute_local_smns(
        np.log(np.where(in_top_right[:, None], [0.9, 0.1], [0.3, 0.7])), positions
    )
    np.testing.assert_allclose(
        maps[[0, 0, -1, -1], [0, -1, 0, -1], 0], [0.3, 0.9, 0.3, 0.3], atol=1e-3
    )


def test_patterns_are_the_means_of_components(model):
    log_weights, alpha = (leaf[:, 1] for leaf in model.pipeline_.layers.context.density)
    figure = plots.plot_cooccurrence(model, model.classes_[1])
    columns = [model.concepts_.tolist().index(name) for name in get_bars(figure.axes[0])[0]]
    drawn = set()
    for axes in figure.axes:
        region = axes.get_subplotspec().rowspan.start
        means = np.array([dirichlet(row).mean() for row in alpha[region]])[:, columns]
        (component,) = np.flatnonzero(np.abs(means - get_bars(axes)[1]).max(1) < 1e-5)
        assert axes.get_title("left") == f"weight {np.exp(log_weights[region, component]):.2f}"
        drawn.add((region, component))
    assert len(drawn) == len(figure.axes) == len(alpha) * min(4, alpha.shape[1])
    assert set(enumerate(log_weights.argmax(1))) <= drawn
    assert set(MARKUP_NAMES) <= render_texts(figure)


def test_class_simplex_shades_the_class_density(model):
    log_weights, alpha = (leaf[:, 0] for leaf in model.pipeline_.layers.context.density)
    indices = [3, 0, 1]
    figure = plots.plot_class_simplex(
        model, model.classes_[0], IMAGES[:3], model.concepts_[indices]
    )
    triangles = [axes for axes in figure.axes if not axes.axison]
    assert len(triangles) == model.recipe_.regions
    for region, axes in enumerate(triangles):
        assert_density(axes, np.exp(log_weights[region]), alpha[region][:, indices])
        assert len(get_points(axes)) == 3 * max(1, model.recipe_.subsets)
        assert [text.get_text() for text in axes.texts] == model.concepts_[indices].tolist()
    assert set(model.concepts_[indices]) <= render_texts(figure)


def test_class_simplex_softens_smns_as_the_context_layer_does(fast_model):
    axes = plots.plot_class_simplex(fast_model, "_x", [IMAGE], fast_model.concepts_[:3]).axes[0]
    power = fast_model.pipeline_.layers.context.softening
    expected = softmax(power * fast_model.describe([IMAGE]).log_smn[:, :3], axis=1)
    np.testing.assert_allclose(get_points(axes), expected, atol=1e-4)
    corners = plots.plot_class_simplex(fast_model, "_x").axes[0].texts
    assert corners[0].get_text() == "_x"


def test_simplex_of_a_fitted_mixture():
    rng = np.random.default_rng(0)
    smns = np.vstack([rng.dirichlet([12, 3, 3], 30), rng.dirichlet([0.5, 4, 14], 70)])
    mixture = DirichletMixture(2, random_state=0).fit(smns)
    axes = plots.plot_simplex(5 * smns, MARKUP_NAMES[:3], mixture).axes[0]
    assert_density(axes, mixture.weights_, mixture.alpha_)
    np.testing.assert_allclose(np.sort(get_points(axes), 0), np.sort(smns, 0), atol=1e-9)


@pytest.mark.filterwarnings("ignore:too few images")
def test_long_labels_do_not_overlap_or_overflow():
    captions = [LONG_NAMES[index % 12 :: 12] for index in range(len(IMAGES))]
    model = ContextModel("fast", **SMALL_SETTINGS).fit(IMAGES, captions)
    counts = np.random.default_rng(0).poisson(0.1, (371, 371))
    for figure in (
        plots.plot_explanation(model, IMAGE),
        plots.plot_cooccurrence(model, LONG_NAMES[0]),
        plots.plot_class_simplex(model, LONG_NAMES[0]),
        plots.plot_confusions(counts, LONG_NAMES),
    ):
        figure.draw_without_rendering()
        names = [t for t in figure.findobj(Text) if t.get_visible() and "…" in t.get_text()]
        boxes = [text.get_window_extent() for text in names]
        assert len(boxes) >= 3
        assert all(
            figure.bbox.contains(*box.min) and figure.bbox.contains(*box.max) for box in boxes
        )
        assert not any(one.overlaps(other) for one, other in itertools.combinations(boxes, 2))


@given(st.text())
def test_format_label_is_printable_and_bounded(name):
    assert format_label(name).isprintable()
    assert len(format_label(name)) == min(len(name), MAX_LABEL_LENGTH)
    assert format_label(name) == name or len(name) > MAX_LABEL_LENGTH or not name.isprintable()


def test_confusions_are_percentages_of_the_true_class():
    axes = plots.plot_confusions([[3, 1, 0], [0, 0, 0], [1, 0, 9]], MARKUP_NAMES[:3]).axes[0]
    cells = {text.get_position()[::-1]: text.get_text() for text in axes.texts}
    assert cells == {(0, 0): "75", (0, 1): "25", (2, 0): "10", (2, 2): "90"}
    assert axes.images[0].get_array().mask[1].all()


def test_confusions_select_most_confused_classes():
    counts = 10 * np.eye(371)
    counts[300, 200] = 30
    axes = plots.plot_confusions(counts, range(371)).axes[0]
    names = get_bars(axes)[0]
    assert len(names) == 25
    assert axes.images[0].get_array()[names.index("300"), names.index("200")] == 75


def test_calibration_matches_scikit_learn():
    rng = np.random.default_rng(0)
    confidence = np.r_[rng.beta(4, 1, 300), 1.0]
    correct = rng.random(301) < confidence**2
    curve, histogram = plots.plot_calibration(confidence, correct).axes
    expected = calibration_curve(correct, confidence, n_bins=15, strategy="uniform")
    np.testing.assert_allclose(curve.lines[0].get_data(), expected[::-1])
    sizes = np.histogram(confidence, 15, (0, 1))[0]
    assert [bar.get_height() for bar in histogram.patches] == sizes[sizes > 0].tolist()


def test_curves_keep_their_names_and_values():
    curves = {name: ([0, 0.5, 1], [1, 0.2 * i, 0.1]) for i, name in enumerate(MARKUP_NAMES)}
    figure = plots.plot_precision_recall(curves, chance=0.15)
    *lines, chance = figure.axes[0].lines
    np.testing.assert_array_equal([line.get_data() for line in lines], list(curves.values()))
    assert list(chance.get_ydata()) == [0.15, 0.15]
    assert [text.get_text() for text in figure.legends[0].texts] == MARKUP_NAMES


@pytest.mark.parametrize(("x", "scale"), [([1, 8, 42], "log"), ([0, 8, 42], "linear")])
def test_a_wide_sweep_is_logarithmic_unless_it_starts_at_zero(x, scale):
    axes = plots.plot_sweep({"a": (x, [3, 2, 1])}, "x", "y").axes[0]
    assert axes.get_xscale() == scale
    np.testing.assert_array_equal(axes.lines[0].get_data(), [x, [3, 2, 1]])


def test_comparison_ranks_the_means():
    axes = plots.plot_comparison({"failed": [], "low": [0.1, 0.3], "high": [0.8]}).axes[0]
    names, means = get_bars(axes)
    assert names == ["high", "low", "failed"]
    np.testing.assert_allclose(means, [0.8, 0.2, np.nan])
    assert [list(line.get_xdata()) for line in axes.lines] == [[0.8], [0.1, 0.3], []]


def test_hits_are_in_order_and_marked(tmp_path):
    hits = [IMAGES[:2], [tmp_path / "gone.jpg", IMAGES[2]], []]
    with collect_reports() as reports:
        figure = plots.plot_hits([IMAGE, None, None], hits, [[True, False], [False, True], []])
    frames = [axes for axes in figure.axes if axes.axison]
    assert [axes.get_xlabel() for axes in frames] == ["query", "1 ✓", "2 ✗", "1 ✗", "2 ✓"]
    images = [axes.images[0].get_array() for axes in frames if axes.images]
    np.testing.assert_array_equal(images, [IMAGE, *IMAGES[:3]])
    assert [report.source for report in reports] == [str(tmp_path / "gone.jpg")]


def test_unreadable_image_is_skipped_or_raises(fast_model, tmp_path):
    missing = tmp_path / "gone.jpg"
    with collect_reports() as reports:
        assert (
            sum(
                len(axes.images)
                for axes in plots.plot_multinomials(fast_model, [missing, IMAGE]).axes
            )
            == 1
        )
    assert len(reports) == 1
    with pytest.raises(HolisticError, match=r"gone\.jpg"):
        plots.plot_explanation(fast_model, missing)


def test_labels_are_literal_and_global_state_is_unchanged():
    import matplotlib.pyplot as plt

    settings, open_figures = mpl.rcParams.copy(), plt.get_fignums()
    curves = dict.fromkeys(MARKUP_NAMES, ([0, 1], [1, 0]))
    for figure in (
        plots.plot_confusions(np.eye(4), MARKUP_NAMES),
        plots.plot_precision_recall(curves),
        plots.plot_sweep(curves, "$x^$", "$y^$"),
        plots.plot_comparison({name: [1] for name in MARKUP_NAMES}),
        plots.plot_hits([IMAGE] * 4, [IMAGES[:2]] * 4, titles=MARKUP_NAMES),
    ):
        assert set(MARKUP_NAMES) <= render_texts(figure)
    assert dict.items(mpl.rcParams) == dict.items(settings)
    assert plt.get_fignums() == open_figures


def test_figure_has_png_representation():
    formats, _ = DisplayFormatter().format(plots.plot_comparison({"a": [1]}))
    assert formats["image/png"].startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda model: plots.plot_multinomials(model, IMAGE), "list of images"),
        (lambda model: plots.plot_multinomials(model, [IMAGE] * 41), "1 to 40 images, not 41"),
        (lambda model: plots.plot_concept_map(model, IMAGE, ["_y"]), "'_y'; choose .*_x"),
        (lambda model: plots.plot_concept_map(model, IMAGE, []), "concepts, not 0"),
        (lambda model: plots.plot_cooccurrence(model, "sea"), "no class 'sea'"),
        (lambda model: plots.plot_class_simplex(model, "_x", [], ["_x"] * 3), "three different"),
        (lambda _: plots.plot_simplex(np.eye(4), "abc"), "three concepts"),
        (lambda _: plots.plot_simplex(-np.eye(3), "abc"), "finite and non-negative"),
        (lambda _: plots.plot_confusions(np.eye(3), "ab"), "2 classes"),
        (lambda _: plots.plot_calibration([50], [True]), "array of probabilities"),
        (lambda _: plots.plot_sweep({"a": ([1], [1, 2])}, "x", "y"), "of equal length"),
        (lambda _: plots.plot_comparison({}), "methods, not 0"),
        (lambda _: plots.plot_hits([IMAGE], []), "one entry per query"),
        (lambda _: plots.plot_hits([IMAGE], [[IMAGE]], [[]]), "each hit"),
    ],
)
def test_invalid_input_raises(fast_model, draw, message):
    with pytest.raises(HolisticError, match=message):
        draw(fast_model)
