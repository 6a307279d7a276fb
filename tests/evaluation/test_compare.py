import csv
import io
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy import stats
from sklearn.base import clone
from sklearn.dummy import DummyClassifier

from holistic_jax import HolisticError, HolisticWarning, collect_reports
from holistic_jax.baselines import BagOfWords, SpatialPyramid
from holistic_jax.cli import run_command_line
from holistic_jax.data.splits import split_per_class
from holistic_jax.evaluation.compare import compare, compute_paired_interval
from holistic_jax.evaluation.compare.specification import build_method
from holistic_jax.features.cache import cached_features
from holistic_jax.features.dct import BlockDct
from holistic_jax.recipes import load_recipe

RECIPE = 'base = "fast"\nsize = 64\ngaussians = 8\nmax_patches = 4000\n'


def test_accuracies_match_seeded_splits(tiny_scenes, tiny_model, tmp_path):
    (recipe := tmp_path / "tiny.toml").write_text(RECIPE)
    methods = {"dummy": DummyClassifier(), "tiny": recipe}
    result = compare(*tiny_scenes, methods, train_per_class=8, splits=2, seed=5)
    images, labels = map(np.array, tiny_scenes)
    expected = []
    with cached_features():
        for seed in (5, 6):
            training, test = split_per_class(labels, 8, seed)
            model = clone(tiny_model).set_params(random_state=seed)
            expected.append(
                model.fit(images[training], labels[training]).score(images[test], labels[test])
            )
    assert result.accuracies == {"tiny": expected, "dummy": [pytest.approx(1 / 6)] * 2}
    best, dummy = result.rows
    assert (best.method, best.dimension, best.low) == ("tiny", 6, None)
    assert best.spread == pytest.approx(np.std(expected, ddof=1))
    assert dummy.low < dummy.difference < dummy.high
    assert dummy.difference == pytest.approx(1 / 6 - np.mean(expected))


def test_features_are_computed_once_and_failure_is_isolated(tiny_scenes, monkeypatch):
    calls, extract = [], BlockDct.__call__
    monkeypatch.setattr(
        BlockDct, "__call__", lambda self, images: calls.append(1) or extract(self, images)
    )
    recipe = load_recipe("hcm-dct", size=64)
    methods = {
        "broken": BagOfWords(0, recipe=recipe),
        "words": BagOfWords(8, cost=1, recipe=recipe),
        "pyramid": SpatialPyramid(8, cost=1, recipe=recipe),
    }
    with pytest.warns(HolisticWarning, match="broken failed"):
        result = compare(*tiny_scenes, methods, splits=2)
    assert len(calls) == len(tiny_scenes[0])
    assert {row.method: row.dimension for row in result.rows[:2]} == {"words": 8, "pyramid": 168}
    assert "n_words must be" in result.rows[2].error
    assert len(result.plot().axes[0].get_yticklabels()) == 3
    assert not hasattr(methods["words"], "classes_")


def test_unreadable_and_duplicate_images_are_reported_once(tiny_scenes, tmp_path):
    images, labels = tiny_scenes
    invalid_data = [tmp_path / "missing.png", *images, images[0]], [labels[0], *labels, labels[0]]
    with collect_reports() as reports:
        result = compare(*invalid_data, DummyClassifier(), splits=2)
    assert len(reports) == 2
    assert result.accuracies == compare(images, labels, DummyClassifier(), splits=2).accuracies


def test_single_split_matches_paired_t_interval():
    differences = np.random.default_rng(0).choice([-1.0, 0, 1], 2000, p=[0.1, 0.75, 0.15])
    expected = stats.ttest_1samp(differences, 0).confidence_interval()
    assert compute_paired_interval([differences], [np.arange(2000)]) == pytest.approx(
        expected, abs=1e-4
    )


def test_interval_is_wide_for_few_images_without_disagreement():
    low, high = compute_paired_interval([np.zeros(10)] * 3, [np.arange(10)] * 3)
    assert low < -0.1 < 0.1 < high


@pytest.mark.parametrize("n_splits", [3, 20])
def test_interval_has_nominal_coverage_with_overlapping_splits(n_splits):
    """Simulate two equally accurate methods, with random effects of image and training set."""
    rng, covered = np.random.default_rng(0), 0
    for _ in range(200):
        image_effects = rng.normal(size=300)
        test_indices = [rng.permutation(300)[:200] for _ in range(n_splits)]
        margins = [image_effects[test] + 0.1 * rng.normal() for test in test_indices]
        low, high = compute_paired_interval(
            [np.sign(margin) * (abs(margin) > 1) for margin in margins], test_indices
        )
        covered += low < 0 < high
    assert 0.92 <= covered / 200 < 1


def test_method_names_ignore_case_and_dashes():
    assert type(build_method(" spatial-pyramid")) is SpatialPyramid
    assert build_method("HCM").recipe == "HCM"


@pytest.mark.parametrize("separator", [" ", ",", ", "])
def test_specification_parses_settings_after_name(separator, tmp_path):
    def build_from_parts(*parts):
        return build_method(separator.join(map(str, parts)), seed=7)

    fisher = build_from_parts("FisherVector", "patch_sizes=16,24", "n-gaussians = 8", "cost=None")
    assert (fisher.patch_sizes, fisher.n_gaussians, fisher.cost) == ((16, 24), 8, None)
    assert (fisher.random_state, build_from_parts("hcm", "random_state=1").random_state) == (7, 1)
    (recipe := tmp_path / "My recipe, size=64.toml").write_text(RECIPE)
    resolved = build_from_parts(recipe, "patch_sizes=16, 24", "Color=no").resolve_recipe()
    assert (resolved.size, resolved.patch_sizes, resolved.colour) == (64, (16, 24), False)
    assert build_from_parts("ClassLDA", "variant=class-specific").variant == "class-specific"


@pytest.fixture
def write_user_module(tmp_path, monkeypatch):
    """Return a function that writes `mine.py` in the working directory."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    yield (tmp_path / "mine.py").write_text
    sys.modules.pop("mine", None)


def test_imported_estimator_class_and_factory(write_user_module):
    write_user_module(
        "from sklearn.svm import SVC\nsvm = SVC(C=3)\ndef make(cost=1): return SVC(C=cost)"
    )
    texts = "mine:svm", "mine.py:SVC C=3", "mine:make cost=3", "mine:make C=3"
    assert [build_method(text).C for text in texts] == [3] * 4
    assert build_method("mine:svm C=5").C == 5
    assert sys.modules["mine"].svm.C == 3


def test_imported_context_program(write_user_module):
    write_user_module("def program(smns, y, n_classes): ...")
    standalone, nested = build_method("mine:program"), build_method("hcm,context=mine:program")
    assert standalone.context is nested.context is sys.modules["mine"].program
    assert (standalone.recipe, nested.recipe) == ("default", "hcm")
    assert build_method("hcm context=logistic-normal").context == "logistic-normal"


def test_recipe_file_imports_nothing(write_user_module):
    write_user_module("program = print")
    Path("mine.toml").write_text("context = 'mine:program'")
    with pytest.raises(HolisticError, match="context cannot be 'mine:program'"):
        build_method("mine.toml")
    assert "mine" not in sys.modules


def test_documented_topic_model_runs_in_compare(write_user_module, tiny_scenes):
    page = (Path(__file__).parents[2] / "docs/baselines.md").read_text("utf-8")
    write_user_module(re.search(r"```python\n# mine.py\n(.*?)```", page, re.S)[1])
    Path("tiny.toml").write_text("base = 'hcm-dct'\nsize = 64")
    method = "mine:topic_model n_topics=6 visualwords__n_words=16 visualwords__recipe=tiny.toml"
    result = compare(
        *tiny_scenes, [method, "ClassLDA n_topics=6 n_words=16 recipe=tiny.toml"], splits=1
    )
    assert min(row.accuracy for row in result.rows) > 2 / 6


@pytest.mark.parametrize(
    ("methods", "options", "message"),
    [
        (["fast", "bow"], {}, "unknown method 'bow'.*BagOfWords"),
        ("PLSA topics=3", {}, "PLSA has no setting 'topics'; it has .*n_topics"),
        ("PLSA n_topics=many", {}, "n_topics must be"),
        ("PLSA,60", {}, "unknown method 'PLSA,60'.*settings after it"),
        ("hcm gausians=3", {}, "did you mean 'gaussians'"),
        ("no_such_module:name", {}, "cannot import no_such_module:name: .*No module named"),
        ("json:nothing", {}, "has no attribute 'nothing'"),
        ("math:pi", {}, "produced a float; specify a scikit-learn classifier"),
        ("json:loads", {}, "produced no estimator: TypeError"),
        (["fast", "fast"], {}, "methods contains fast twice"),
        ([BagOfWords], {}, "estimator object"),
        ([], {}, "from 1 to"),
        ("fast", {"train_per_class": 3}, "class 'a' has 3 images"),
        ("fast", {"splits": 0}, "splits must be"),
        ("fast", {"seed": -1}, "seed must be"),
    ],
)
def test_invalid_arguments_raise_before_reading_images(methods, options, message):
    with collect_reports() as reports, pytest.raises(HolisticError, match=message):
        compare([f"missing{index}.png" for index in range(6)], list("aaabbb"), methods, **options)
    assert not reports


def test_compare_command_writes_rows_and_plot(tiny_scenes, tmp_path, capsys):
    for index, (image, label) in enumerate(zip(*tiny_scenes, strict=True)):
        (tmp_path / "images" / label).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(tmp_path / "images" / label / f"{index}.png")
    (recipe := tmp_path / "tiny.toml").write_text(RECIPE)
    command = ["compare", str(tmp_path / "images"), f"--method={recipe}", "--splits=1", "--plot"]
    for _ in range(2):  # the second run overwrites the first plot
        assert run_command_line([*command, str(tmp_path / "plot.png")]) == 0
        (row,) = csv.DictReader(io.StringIO(capsys.readouterr().out))
        assert float(row["accuracy"]) > 1 / 6
        assert (row["spread"], row["dimension"]) == ("", "6")
    image_path = tmp_path / "images/city/0.png"
    before = image_path.read_bytes()
    assert run_command_line([*command, str(image_path)]) == 1
    assert image_path.read_bytes() == before
