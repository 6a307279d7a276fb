import csv
import json
import re
import shutil
from itertools import pairwise

import numpy as np
import pytest
from PIL import Image
from scipy.stats import entropy
from sklearn.metrics import average_precision_score, balanced_accuracy_score
from sklearn.naive_bayes import MultinomialNB

from holistic_jax import ContextModel, HolisticError, HolisticWarning, cached_features, load_dataset
from holistic_jax.appearance.concept_mixtures import DirectMixtureConfig
from holistic_jax.baselines import BagOfWords, SemanticSVM, VisualWords
from holistic_jax.cli import run_command_line
from holistic_jax.data.splits import split_per_class
from holistic_jax.data.synthetic import synthetic_scenes
from holistic_jax.evaluation.labelled_images import LabelledImages
from holistic_jax.evaluation.papers import TABLES, classification, reproduce, rules, search, study
from holistic_jax.evaluation.papers import split_context as contexts
from holistic_jax.evaluation.papers.classification import LAYERS
from holistic_jax.evaluation.papers.datasets import (
    N8,
    N15,
    load_corel_datasets,
    load_scene_datasets,
)
from holistic_jax.evaluation.papers.reproduction import build_sections
from holistic_jax.evaluation.papers.word_concepts import estimate_word_bias
from holistic_jax.recipes import load_recipe

PONCE_NAMES = [
    *("bedroom", "CALsuburb", "industrial", "kitchen", "livingroom", "MITcoast", "MITforest"),
    *("MIThighway", "MITinsidecity", "MITmountain", "MITopencountry", "MITstreet"),
    *("MITtallbuilding", "PARoffice", "store"),
]
# Under these settings the papers' recipes are identical, so they share compiled code.
SETTINGS = {"features": "dct", "colour": False, "coefficients": 16, "dimensions": 8, "size": 48}
SETTINGS |= {"variance_floor": 0.05}
SETTINGS |= {"gaussians": 4, "max_patches": 200, "subsets": 8, "dirichlets": 2}


def write_scenes(directory, names):
    images, _ = synthetic_scenes(15, size=(48, 48))
    for index, image in enumerate(images[: 6 * len(names)]):
        (directory / names[index // 6]).mkdir(exist_ok=True)
        Image.fromarray(image).save(directory / names[index // 6] / f"{index:02}.png")
    return directory


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    return write_scenes(tmp_path_factory.mktemp("scenes"), N15)


@pytest.fixture(scope="module")
def captions(scenes, tmp_path_factory):
    path = tmp_path_factory.mktemp("corel") / "captions.csv"
    with path.open("w", newline="") as file:
        rows = csv.writer(file)
        rows.writerow(["path", "split", "cd", "labels"])
        for index in range(90):
            load_split, tags = "train" if index % 3 else "test", f"word{index // 30}|rare{index}"
            rows.writerow(
                [scenes / N15[index // 6] / f"{index:02}.png", load_split, index // 6, tags]
            )
    return path


@pytest.fixture
def reproduce_tiny(scenes, tmp_path):
    def run_tables(*tables, **options):
        options = {"scene15": scenes, "train_per_class": 4, "settings": SETTINGS} | options
        return reproduce(tmp_path / "out", tables, **options)

    return run_tables


@pytest.fixture
def fit_seeds(monkeypatch):
    """The seed of each appearance layer that is fitted."""
    seeds, fit = [], DirectMixtureConfig.fit

    def record_fit(config, training, sample, seed):
        if len(training.classes) == len(N15):  # and not the two that are timed
            seeds.append(seed)
        return fit(config, training, sample, seed)

    monkeypatch.setattr(DirectMixtureConfig, "fit", record_fit)
    return seeds


@pytest.fixture
def split_context(scenes):
    data = load_scene_datasets(scenes, 4)["N15"]
    with contexts.open_split_context(data, load_recipe("hcm", **SETTINGS), 0, False) as context:
        yield context


def load_split(scenes, seed):
    images, labels = map(np.array, load_dataset(scenes))
    parts = split_per_class(labels, 4, seed)
    return [(images[part].tolist(), labels[part].tolist()) for part in parts]


def test_row_matches_model_accuracy_on_seeded_splits(reproduce_tiny, scenes):
    overall, balanced = [], []
    for seed in range(2):
        training, (images, labels) = load_split(scenes, seed)
        predicted = (
            ContextModel("hcm", random_state=seed, **SETTINGS).fit(*training).predict(images)
        )
        overall.append(100 * np.mean(predicted == labels))
        balanced.append(100 * balanced_accuracy_score(labels, predicted))
    expected_cells = [
        f"{np.mean(values):.2f} ± {np.std(values, ddof=1):.2f}" for values in (overall, balanced)
    ]
    assert reproduce_tiny("hcm", splits=2)["hcm"].rows[1] == [
        "Context",
        "77.20 ± 0.39",
        *expected_cells,
        2,
        15,
    ]


def test_results_are_reused_unless_stale_or_corrupt(reproduce_tiny, fit_seeds, tmp_path):
    reproduce_tiny("hcm")
    reproduce_tiny("hcm", splits=2)
    assert reproduce_tiny("HCM")["hcm"].rows[0][4] == 2
    assert fit_seeds == [0, 1]
    next((tmp_path / "out/experiments").glob("N15-1-*")).write_text("{")
    reproduce_tiny("hcm", splits=2)
    reproduce_tiny("hcm", settings=SETTINGS | {"variance_floor": 0.5})
    assert fit_seeds == [0, 1, 1, 0]
    assert "variance_floor=0.5" in (tmp_path / "out/results.md").read_text("utf-8")


def test_code_change_invalidates_results(reproduce_tiny, fit_seeds, tmp_path, monkeypatch):
    (source := tmp_path / "package/layers/any.py").parent.mkdir(parents=True)
    monkeypatch.setattr(study, "PACKAGE_DIRECTORY", tmp_path / "package")
    monkeypatch.setattr(study, "compute_code_checksum", study.compute_code_checksum.__wrapped__)
    for code in ("ridge = 1", "ridge = 1", "ridge = 2"):
        source.write_text(code)
        reproduce_tiny("hcm")
    assert fit_seeds == [0, 0]


def test_checksum_depends_on_image_content_not_paths(scenes, tmp_path):
    copy = write_scenes(tmp_path, N15)
    checksum = load_scene_datasets(scenes, 4)["N15"].checksum
    assert load_scene_datasets(copy, 4)["N15"].checksum == checksum
    Image.effect_noise((48, 48), 50).save(copy / "Coast/00.png")
    assert load_scene_datasets(copy, 4)["N15"].checksum != checksum


def test_tables_share_one_fit_and_one_page(reproduce_tiny, fit_seeds, tmp_path, monkeypatch):
    monkeypatch.setattr(search, "DIRICHLET_COUNTS", (2,))
    monkeypatch.setattr(rules, "NUTS_IMAGE_COUNT", 1)
    # With the default capacity, NUTS spends a minute on the padding of these small images.
    monkeypatch.setattr("holistic_jax.models.posteriors.PATCH_CAPACITY", 1)
    sections = reproduce_tiny("rules", "figure10", "figure12", "timings", "qbce")
    page = (tmp_path / "out/results.md").read_text("utf-8")
    sections |= reproduce_tiny("table1")
    assert fit_seeds == [0]
    product, geometric, _ = (float(row[2].split()[0]) for row in sections["table1"].rows)
    assert 0 <= product < geometric <= np.log2(15)
    distances = [float(row[-1]) for row in sections["rules"].rows]
    assert 0 < distances[3] < distances[0] <= 1  # a one-hot SMN is far from the posterior mean
    assert "Table I:" in page  # not requested, but its experiments are finished
    assert "Table IV" not in page
    figures = list((tmp_path / "out").glob("*.png"))
    assert len(figures) == page.count("![") == 8
    assert all(f"]({figure.name})" in page for figure in figures)


def test_variants_match_full_fits_and_score_each_image_once(split_context, monkeypatch):
    calls, apply_to_image = [], contexts.apply_to_image
    monkeypatch.setattr(
        contexts, "apply_to_image", lambda *arguments: calls.append(1) or apply_to_image(*arguments)
    )
    actual = [
        split_context.describe(split_context.fit_variant(**settings), split_context.test.images)
        for settings in ({}, {"dirichlets": 1})
    ]
    assert len(calls) == 90
    full_fit = ContextModel("hcm", **SETTINGS | {"dirichlets": 1}).fit(*split_context.training)
    expected = full_fit.describe(split_context.test.images)
    np.testing.assert_allclose(actual[0].log_smn, expected.log_smn, atol=0.01)
    np.testing.assert_allclose(np.exp(actual[1].log_cmn), np.exp(expected.log_cmn), atol=0.01)
    as_model = split_context.build_model(dirichlets=1).cmn(split_context.test.images)
    np.testing.assert_allclose(as_model, np.exp(expected.log_cmn), atol=0.01)


def test_retrieval_matches_brute_force(split_context):
    actual = search.measure_retrieval(split_context)
    training_smns, test_smns = (
        np.exp(split_context.fit_variant().predict_all(part.images).log_smn, dtype=float)
        for part in (split_context.training, split_context.test)
    )
    training_labels, labels = (
        np.ravel(split_context.training.labels),
        np.ravel(split_context.test.labels),
    )
    precisions = {"training": [], "unseen": []}
    for index, (query, label) in enumerate(zip(test_smns, labels, strict=True)):
        others = np.delete(test_smns, index, 0), np.delete(labels, index)
        for name, (smns, database_labels) in {
            "training": (training_smns, training_labels),
            "unseen": others,
        }.items():
            similarity = -entropy(query, smns, axis=1)
            precisions[name].append(average_precision_score(database_labels == label, similarity))
    for name, values in precisions.items():
        assert actual[name]["QBSE"]["map"] == pytest.approx(np.mean(values), abs=1e-3)


def test_baseline_row_matches_estimator(split_context, scenes):
    actual = classification.measure_baseline(split_context, "BagOfWords", {"n_words": 8})[
        "baseline"
    ]
    training, test = load_split(scenes, 0)
    with cached_features():
        expected = BagOfWords(8, recipe=split_context.recipe).fit(*training).score(*test)
    assert actual[::2] == (pytest.approx(expected), 8)


def test_visual_word_appearance_matches_naive_bayes_on_test_images(tiny_scenes, tiny_unseen):
    recipe = load_recipe("hcm", **SETTINGS | {"colour": True, "size": 64, "patch_floor": 0.0})
    training, test = (LabelledImages.from_inputs(*part) for part in (tiny_scenes, tiny_unseen))
    with cached_features():
        context = contexts.SplitContext(training, test, recipe, 0)
        actual = classification.measure_visual_word_layers(context, 16)
        words = VisualWords(16, recipe=recipe)
        reference = MultinomialNB(alpha=0.01)
        reference.fit(words.fit_transform(training.images), training.flat_labels)
        expected = reference.score(words.transform(test.images), test.flat_labels)
    assert actual["appearance"][0] == pytest.approx(expected)
    assert min(actual[layer][0] for layer in LAYERS) > 0.5  # chance is 1/6


def test_in_sample_bias_matches_leave_one_out_refit():
    counts, y = np.random.default_rng(0).poisson(2, (6, 5)).astype(np.float32), np.arange(6) % 2
    bias = estimate_word_bias(counts, np.eye(2, dtype=bool)[y])
    for index, image_counts in enumerate(counts):
        in_sample, held_out = (
            MultinomialNB(alpha=0.01).fit(counts[rows], y[rows]).feature_log_prob_
            @ image_counts
            / image_counts.sum()
            for rows in (np.arange(6), np.arange(6) != index)
        )
        np.testing.assert_allclose(bias[index], in_sample - held_out, atol=1e-5)


@pytest.mark.parametrize("held_out", [False, True])
def test_semantic_svm_row_matches_estimator(split_context, scenes, held_out):
    training, test = load_split(scenes, 0)
    expected = (
        SemanticSVM(held_out=held_out, recipe=split_context.recipe).fit(*training).score(*test)
    )
    actual = classification.measure_semantic_svm(split_context, held_out)["baseline"][0]
    assert actual == pytest.approx(expected, abs=0.04)  # one image, for float16 scores


def test_every_image_is_re_encoded(scenes, tmp_path):
    Image.new("RGB", (16, 16)).save(tmp_path / "q.jpg", quality=75)
    data = load_scene_datasets(scenes, 4)["N15-Q75"]
    with contexts.open_split_context(
        data, load_recipe("hcm", **SETTINGS), 0, False
    ) as split_context:
        for path in (*split_context.training.images, *split_context.test.images):
            with Image.open(path) as image, Image.open(tmp_path / "q.jpg") as reference:
                assert image.quantization == reference.quantization


def test_every_table_plans_its_experiments(scenes, captions, tmp_path):
    planned = study.Study(
        load_scene_datasets(scenes, 4) | load_corel_datasets(captions, 4), 3, {}, tmp_path
    )
    files = {
        name: {experiment.path for experiment in build_sections([name], planned)[1]}
        for name in TABLES
    }
    assert all(files.values())
    assert len(files["hcm"]) == 2 * 3
    for name in ("table2", "table3", "table4", "topics", "steps"):
        assert len(files["hcm"] & files[name]) == 3  # the Dirichlets, on each split
    assert len(files["table5"]) == 9 + 2 * 3  # Corel's own split, and random ones of two sets


def test_each_step_changes_one_setting_from_the_printed_recipe_to_hcm(scenes, tmp_path):
    planned = study.Study(load_scene_datasets(scenes, 4), 1, {}, tmp_path)
    # The two columns of a row share one experiment.
    experiments = build_sections(["steps"], planned)[1][::2]
    recipes = [
        experiment.recipe.replace_settings(**experiment.options) for experiment in experiments
    ]
    assert (recipes[0], recipes[-1]) == (load_recipe("hcm-printed"), load_recipe("hcm"))
    changes = [set(a.settings.items()) - set(b.settings.items()) for a, b in pairwise(recipes)]
    assert list(map(len, changes)) == [1] * 8


def test_cell_shows_experiment_of_its_row_and_column(scenes, tmp_path):
    planned = study.Study(load_scene_datasets(scenes, 4), 1, {}, tmp_path)
    names = ["table2", "gaussians", "qbce-printed"]
    for experiment in build_sections(names, planned)[1]:
        recipe = experiment.recipe.replace_settings(**experiment.options)
        accuracies = recipe.gaussians / 1024, recipe.dirichlets / 100 + recipe.leave_out / 2
        maps = {"QBSE": {"map": 0.25}, "QBCE": {"map": len(recipe.rule) / 10}}
        actual = {
            name: (accuracy, 0, 15) for name, accuracy in zip(LAYERS, accuracies, strict=True)
        }
        experiment.save_result(
            actual | {"training": maps, "unseen": maps | {"QBSE": {"map": 0.125}}}
        )
    table2, losses, interpretations = (
        section.rows for section in build_sections(names, planned)[0].values()
    )
    assert [row[2:] for row in table2[2:5]] == [
        ["50.00 (1)", "50.00 (1)"],
        ["1.00 (1)", "51.00 (1)"],
        ["3.00 (1)", "53.00 (1)"],
    ]
    assert losses[1][1:] == ["50.00 → 6.25", "87.5% (21%)", "92.00 → 92.00", "0.0% (5%)"]
    assert interpretations[1][2:] == ["0.250, 0.600", "0.125, 0.600", "12.00"]


def test_datasets_have_expected_classes_and_splits(captions, tmp_path):
    sets = load_scene_datasets(write_scenes(tmp_path, PONCE_NAMES), 4) | load_corel_datasets(
        captions, 10
    )
    classes = {name: set(np.ravel(data.labelled_images.labels)) for name, data in sets.items()}
    assert (classes["N15"], classes["N8"]) == (set(N15), set(N8))
    assert classes["N15"] - classes["N13"] == {"Store", "Industrial"}
    assert classes["C43"] == {"word0", "word1", "word2"}
    assert len(sets["C43"].labelled_images.images) == 30
    assert list(map(len, sets["C50"].split_indices(5))) == [60, 30]
    for name, sizes in ("C50-random", [75, 15]), ("C43-random", [27, 3]):
        first, second = sets[name].split_indices(0), sets[name].split_indices(1)
        assert list(map(len, first)) == sizes
        assert sorted(np.concatenate(first)) == list(range(sum(sizes)))
        assert set(first[1]) != set(second[1])


def test_failed_experiment_omits_only_its_table(reproduce_tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(contexts.SplitContext, "build_model", lambda self: 1 / 0)
    with (
        pytest.warns(HolisticWarning, match="ZeroDivisionError"),
        pytest.raises(HolisticError, match="1 experiment failed"),
    ):
        reproduce_tiny("figure12", "hcm")
    assert "HCM on N15" in (tmp_path / "out/results.md").read_text("utf-8")


@pytest.mark.parametrize(
    ("tables", "options", "message"),
    [
        (["table9"], {}, "unknown table 'table9'"),
        (["table5"], {}, "table5 requires --corel5k"),
        ([], {"scene15": None}, "no data"),
        ([], {"train_per_class": 100}, "has 6 images"),
        ([], {"train_per_class": 0}, "train_per_class must be"),
        ([], {"splits": 0}, "splits must be"),
        ([], {"settings": {"gausians": 2}}, "did you mean"),
    ],
)
def test_invalid_arguments_raise_before_creating_output(
    reproduce_tiny, tmp_path, tables, options, message
):
    with pytest.raises(HolisticError, match=message):
        reproduce_tiny(*tables, **options)
    assert not (tmp_path / "out").exists()


def test_wrong_scene_classes_and_nonempty_output_raise(reproduce_tiny, scenes, tmp_path):
    copy = shutil.copytree(scenes, tmp_path / "copy")
    (copy / "Store").rename(copy / "Shop")
    with pytest.raises(HolisticError, match="'Shop'"):
        reproduce_tiny(scene15=copy)
    shutil.rmtree(copy / "Shop")
    with pytest.raises(HolisticError, match=r"lacks .*: Store"):
        reproduce_tiny(scene15=copy)
    (tmp_path / "out").mkdir()
    (tmp_path / "out/results.md").write_text("mine")
    with pytest.raises(HolisticError, match="contains other files"):
        reproduce_tiny()
    assert (tmp_path / "out/results.md").read_text() == "mine"


def test_reproduce_command_prints_tables_and_settings_notice(scenes, tmp_path, capsys):
    command = ["reproduce", "hcm", f"--scene15={scenes}", f"-o{tmp_path}", "--train-per-class=4"]
    command += [f"--set={name}={value}" for name, value in SETTINGS.items()]
    assert run_command_line([*command, "--json"]) == 0
    row = json.loads(capsys.readouterr().out)[1]
    assert run_command_line(command) == 0
    printed = capsys.readouterr()
    assert f"| Context | 77.20 ± 0.39 | {row['Ours']} |" in printed.out
    assert re.search("not the papers' settings: .*gaussians=4.*train_per_class=4", printed.err)
