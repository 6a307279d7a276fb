"""Discovery and open-set detection recover planted classes, through the public interfaces."""

import csv
import json
import pickle
from pathlib import Path

import jax
import numpy as np
import pytest
from PIL import Image
from planted_concepts import generate_images, patch_siglip
from sklearn.base import clone

from holistic_jax import ContextModel, Index, sort
from holistic_jax.cli import run_command_line
from holistic_jax.errors import HolisticError
from holistic_jax.features.siglip import Siglip
from holistic_jax.pipeline import fitting
from holistic_jax.pipeline.serialisation import serialise_model
from holistic_jax.training.training_set import build_unlabelled_set

SIZES = {"pizza": 21, "beach": 17, "violin": 14, "beagle": 12}
IMAGES, LABELS = generate_images(SIZES)
UNSEEN_IMAGES, UNSEEN_LABELS = generate_images(dict.fromkeys([*SIZES, "laundromat"], 10), seed=1)
MISSING_PATHS = [f"{index}.png" for index in range(30)]  # reading them gives another error


@pytest.fixture(scope="module", autouse=True)
def stub_siglip():
    with pytest.MonkeyPatch.context() as monkeypatch:
        patch_siglip(monkeypatch)
        yield


@pytest.fixture(scope="module")
def discovered_model():
    return ContextModel("siglip").fit(unlabelled=IMAGES)


@pytest.fixture
def inbox(tmp_path, monkeypatch):
    """Change to a directory that has `IMAGES` in `inbox`, in class directories."""
    monkeypatch.chdir(tmp_path)
    for index, (pixels, label) in enumerate(zip(IMAGES, LABELS, strict=True)):
        Path("inbox", label).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(f"inbox/{label}/{index}.png")
    return tmp_path / "inbox"


def get_discovered_sizes(model):
    return model.pipeline_.training_metadata.profiles.discovered_sizes


def assert_familiar_classes(model, expected):
    """Assert that new images of the `expected` classes are familiar, and others are not."""
    is_unfamiliar = model.unfamiliar(UNSEEN_IMAGES)
    rates = {label: is_unfamiliar[label == UNSEEN_LABELS].mean() for label in set(UNSEEN_LABELS)}
    assert rates == pytest.approx(
        {label: float(label not in expected) for label in rates}, abs=0.25
    )


def test_discovery_recovers_the_classes_with_their_names_and_sizes(discovered_model):
    model = discovered_model
    assert (model.classes_.tolist(), model.discovered_classes_) == (sorted(SIZES), list(SIZES))
    assert get_discovered_sizes(model) == SIZES
    assert {name: top[0] for name, top in model.class_concepts_.items()} == {n: n for n in SIZES}
    assert model.predict(UNSEEN_IMAGES[:40]).tolist() == UNSEEN_LABELS[:40].tolist()
    assert_familiar_classes(model, SIZES)
    assert np.isnan(model.held_out_accuracy_)


def test_discovery_ignores_image_order_and_exact_duplicates(discovered_model):
    images = [IMAGES[index] for index in np.random.default_rng(0).permutation(len(IMAGES))]
    model = clone(discovered_model).fit(unlabelled=images + IMAGES[:5])
    assert serialise_model(model.pipeline_) == serialise_model(discovered_model.pipeline_)


def test_near_duplicate_group_counts_once():
    copies = np.repeat([IMAGES[-1]], 30, 0)
    copies[:, -1, -1, 2] = np.arange(30)
    assert get_discovered_sizes(ContextModel("siglip").fit(unlabelled=[*IMAGES, *copies])) == SIZES
    with pytest.raises(HolisticError, match=r"at least 20 different images; got 1$"):
        ContextModel("siglip").fit(unlabelled=list(copies))


@pytest.mark.parametrize("n_classes", [2, 6])
def test_n_classes_gives_that_many_distinct_names(n_classes):
    model = ContextModel("siglip", n_classes=n_classes).fit(unlabelled=IMAGES)
    assert len(set(model.classes_)) == len(model.discovered_classes_) == n_classes
    assert sum(get_discovered_sizes(model).values()) == len(IMAGES)


@pytest.mark.parametrize("container", [list, np.array])
def test_vocabulary_limits_the_classes_and_is_stored(container, tmp_path):
    names = ["caf\udce9", "森林"]  # a directory's name can have a surrogate escape
    model = ContextModel("siglip", vocabulary=container(names)).fit(unlabelled=IMAGES)
    model.save(tmp_path / "model")
    loaded = ContextModel.load(tmp_path / "model")
    assert loaded.classes_.tolist() == sorted(loaded.discovered_classes_) == names
    assert loaded.pipeline_.vocabulary.names == list(loaded.vocabulary) == names


def test_n_classes_above_the_distinct_embeddings_raises():
    images = np.array(IMAGES)
    images[:, :2] = np.where(
        (LABELS == "pizza")[:, None, None, None], images[0, :2], images[-1, :2]
    )
    with pytest.raises(HolisticError, match="too similar to divide into n_classes = 4"):
        ContextModel("siglip", n_classes=4).fit(unlabelled=list(images))


def test_one_class_raises_and_names_it():
    with pytest.raises(HolisticError, match=r"all 64 images look like one class, 'beach'.*--class"):
        ContextModel("siglip").fit(unlabelled=generate_images({"beach": 64})[0])


def test_image_deleted_during_discovery_is_skipped(inbox, monkeypatch):
    def scan_then_delete(*arguments):
        unlabelled = build_unlabelled_set(*arguments)
        (inbox / "pizza" / "0.png").unlink(missing_ok=True)
        return unlabelled

    monkeypatch.setattr(fitting, "build_unlabelled_set", scan_then_delete)
    with pytest.warns(UserWarning, match=r"0\.png"):
        model = ContextModel("siglip").fit(unlabelled=inbox)
    assert get_discovered_sizes(model) == SIZES | {"pizza": 20}


def test_discovered_model_is_an_ordinary_model(discovered_model, inbox):
    discovered_model.save("model")
    expected = discovered_model.describe(UNSEEN_IMAGES)
    for model in ContextModel.load("model"), pickle.loads(pickle.dumps(discovered_model)):
        np.testing.assert_equal(model.describe(UNSEEN_IMAGES), expected)
        assert model.class_concepts_ == discovered_model.class_concepts_
    np.testing.assert_allclose(model.scorer()(UNSEEN_IMAGES[0]), expected.log_cmn[0], atol=1e-3)
    sort(model, inbox, "sorted")
    assert len(list(Path("sorted/pizza").iterdir())) >= 0.8 * SIZES["pizza"]
    Index("index", model).update(inbox)
    assert Path(Index("index").search(UNSEEN_IMAGES[0])[0].path).parent.name == "pizza"


def test_discovered_appearance_is_reused_with_labels_only(discovered_model):
    model = ContextModel("siglip").fit(IMAGES, LABELS == "beach", appearance=discovered_model)
    assert (model.concepts_.tolist(), model.discovered_classes_) == (sorted(SIZES), [])
    assert model.score(UNSEEN_IMAGES[:40], UNSEEN_LABELS[:40] == "beach") > 0.9
    with pytest.raises(HolisticError, match="reused appearance layer cannot discover classes"):
        model.fit(unlabelled=IMAGES, appearance=discovered_model)


@pytest.mark.parametrize("has_collection", [True, False])
@pytest.mark.parametrize("has_labels", [True, False])
def test_unnamed_classes_are_unfamiliar_and_reported(has_labels, has_collection):
    images, labels = generate_images({"pizza": 8, "beach": 8}, seed=2)
    arguments = {"X": images, "y": labels} if has_labels else {"names": ["pizza", "beach"]}
    model = ContextModel("siglip").fit(**arguments, unlabelled=IMAGES if has_collection else None)
    assert model.classes_.tolist() == ["beach", "pizza"]
    assert_familiar_classes(model, ["beach", "pizza"])
    expected = {"violin": 14, "beagle": 12} if has_collection else {}
    assert get_discovered_sizes(model) == pytest.approx(expected, abs=1)
    top_concepts = {name: concepts[0] for name, concepts in model.class_concepts_.items()}
    assert top_concepts == {name: name for name in ["beach", "pizza", *expected]}


def test_integer_labels_are_described_by_the_concepts_of_their_images():
    images, _ = generate_images({"pizza": 8, "beach": 8}, seed=2)
    model = ContextModel("siglip").fit(images, [0] * 8 + [1] * 8)
    assert {name: top[0] for name, top in model.class_concepts_.items()} == {0: "pizza", 1: "beach"}
    assert_familiar_classes(model, ["pizza", "beach"])
    # The hierarchy applies to those concepts, not to the ones that are nearest to "0" and "1".
    layers = model.pipeline_.layers
    implying = np.array(layers.general_vocabulary.names)[layers.open_set_detector.is_implying]
    assert "tropical beach" in implying


@pytest.mark.parametrize("unlabelled", [IMAGES, None], ids=["collection", "names only"])
def test_concept_counts_for_the_name_that_it_implies(unlabelled):
    """The stub's "dog" is unrelated to its "beagle", so only the hierarchy connects them."""
    model = ContextModel("siglip").fit(names=["dog", "beach"], unlabelled=unlabelled)
    assert_familiar_classes(model, ["beagle", "beach"])
    assert "beagle" not in model.discovered_classes_


def test_fit_prints_discovered_names_as_text(inbox, capsys):
    Path("concepts.txt").write_text('=1+1\npizza\nbeach\nbread, "rye"\n')
    command = ["fit", "--unlabelled", "inbox", "--vocabulary", "concepts.txt", "-o", "m.holistic"]
    assert run_command_line(command) == 0
    rows = list(csv.DictReader(capsys.readouterr().out.splitlines()))
    assert [int(row["images"]) for row in rows] == list(SIZES.values())
    assert {row["label"] for row in rows[2:]} == {"'=1+1", 'bread, "rye"'}
    assert rows[0]["concepts"].startswith("pizza|")

    Path("concepts.txt").unlink()
    assert run_command_line(["info", "m.holistic", "--json"]) == 0
    rows = [r for r in json.loads(capsys.readouterr().out) if r["fact"] == "discovered_photos"]
    assert {row["label"] for row in rows} == {"=1+1", "pizza", "beach", 'bread, "rye"'}


def test_fit_with_names_reports_other_classes_on_standard_error(inbox, capsys):
    command = "fit --name pizza --name beach --unlabelled inbox -o m.holistic --json"
    assert run_command_line(command.split()) == 0
    output = capsys.readouterr()
    assert json.loads(output.out)[0]["classes"] == 2
    assert "14 images look like 'violin', which is none of the classes" in output.err


def test_stored_arrays_are_single_precision(discovered_model):
    """CI also runs this test with `jax_enable_x64`."""
    named_model = ContextModel("siglip").fit(names=["pizza", "beach"], unlabelled=IMAGES)
    arrays = jax.tree.leaves([model.pipeline_.layers for model in (discovered_model, named_model)])
    assert {array.dtype.name for array in arrays if array.dtype.kind == "f"} == {"float32"}


@pytest.mark.parametrize(
    ("settings", "arguments", "message"),
    [
        ({}, {"unlabelled": MISSING_PATHS[:19]}, "at least 20 different images; got 19"),
        ({"n_classes": 1}, {}, "n_classes must be at least 2.*got 1"),
        ({"n_classes": 31}, {}, "at most the 30 different images.*got 31"),
        ({"n_classes": 3, "vocabulary": ("a", "b")}, {}, "vocabulary's 2 concepts; got 3"),
        ({"n_classes": 2}, {"names": ["a", "b"]}, r"n_classes \(--classes\) is for discovery"),
        ({"vocabulary": []}, {}, "vocabulary must have from 2 to 50,000 concepts; got 0"),
        ({"vocabulary": ["Dog", "dog", ""]}, {"names": ["a", "b"]}, "concepts; got 1"),
        ({"vocabulary": [1, 2]}, {}, r"vocabulary cannot be \[1, 2\]"),
        ({"vocabulary": Path("absent.txt")}, {}, r"absent\.txt: no such file"),
        ({"recipe": "fast"}, {}, "needs a text encoder; use the recipe siglip"),
        ({"appearance": "kernel"}, {}, "needs a text encoder.*default `appearance`"),
        ({}, {"names": ["beach"]}, "'beach' is the only name"),
    ],
)
def test_invalid_input_raises_before_weights_or_images_are_read(
    settings, arguments, message, monkeypatch
):
    monkeypatch.delattr(Siglip, "hash_text_encoder")  # the base class raises NotImplementedError
    model = ContextModel(**{"recipe": "siglip"} | settings)
    with pytest.raises(HolisticError, match=message):
        model.fit(**{"unlabelled": MISSING_PATHS} | arguments)
