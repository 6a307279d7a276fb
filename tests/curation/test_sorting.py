"""Sorting into class directories, repeated runs, and fitting on the output."""

import os
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image
from sklearn.base import clone

from holistic_jax import (
    ContextModel,
    HolisticError,
    collect_reports,
    load_dataset,
    load_sources,
    sort,
)
from holistic_jax.curation import output_directory
from holistic_jax.curation.file_names import NameAllocator
from holistic_jax.data.directories import is_system_name
from holistic_jax.data.sort_manifest import MANIFEST_FILE_NAME, lock_manifest, query_manifest

FORMAT_1 = Path(__file__).parents[1] / "fixtures/format-1"


@pytest.fixture(autouse=True)
def inbox(tmp_path, monkeypatch, tiny_unseen):
    """Sixty images in directories by true class, with only ten distinct file names."""
    monkeypatch.chdir(tmp_path)
    for pixels, label in zip(*tiny_unseen, strict=True):
        (directory := Path("inbox", label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(directory / f"{len(os.listdir(directory))}.png")


def read_images(directory):
    return {
        str(path.relative_to(directory)): path.read_bytes()
        for path in Path(directory).rglob("*.png")
    }


def copy_pipeline(model, **changes):
    return replace(model.pipeline_, **{"identity": "another", **changes})


@pytest.mark.parametrize("link", [False, True])
def test_sort_writes_each_image_once_and_preserves_originals(tiny_model, link):
    before = read_images("inbox")
    result = sort(tiny_model, "inbox", "out", 0.9, link=link)
    assert read_images("inbox") == before
    assert sorted(read_images("out").values()) == sorted(before.values())
    assert len({Path(name).name for name in read_images("out")}) == 60
    assert result.filed + result.to_review == len(result.placed) == 60
    assert result.expected_precision >= 0.9
    assert result.labels == 72

    filed = [placement for placement in result.placed if placement.status == "filed"]
    assert [placement.label for placement in filed] == list(
        tiny_model.predict([placement.path for placement in filed])
    )
    assert (
        np.mean([Path(placement.path).parent.name == placement.label for placement in filed]) > 0.85
    )
    for path, destination, status, label, _ in result.placed:
        assert Path(destination).parent == Path("out", label if status == "filed" else "_review")
        assert Path(destination).stem.startswith(Path(path).stem)
        assert os.path.islink(destination) == link
        assert os.path.getmtime(destination) == os.path.getmtime(path)
    assert Path(result.sheet).read_text().count("<img") == 60


def test_second_run_preserves_user_changes(tiny_model):
    first = sort(tiny_model, "inbox", "out", 0.97)
    filed, pending = (
        [
            Path(placement.destination)
            for placement in first.placed
            if (placement.status == "filed") == is_filed
        ]
        for is_filed in (True, False)
    )
    Path("out/new").mkdir()
    filed[0].rename(Path("out/new", filed[0].name))
    filed[1].rename(Path("out/_review", filed[1].name))
    filed[2].unlink()
    pending[0].unlink()
    shutil.copy(pending[1], "out/new")
    Image.open(pending[2]).rotate(90).save(pending[2])
    corrected = read_images("out")
    assert sort(tiny_model, "inbox", "out", 0.97).left_alone == 60
    assert read_images("out") == corrected

    shutil.rmtree("inbox")
    second = sort(copy_pipeline(tiny_model), "out/_review", "out", 0)
    moved = {f"_review/{Path(placement.destination).name}" for placement in second.placed}
    familiar = {
        placement.destination for placement in first.placed if placement.status == "doubtful"
    }
    assert {Path("out", name) for name in moved} == set(map(Path, familiar)) - set(pending[:3])
    assert moved == corrected.keys() - read_images("out").keys() != set()
    assert sorted(read_images("out").values()) == sorted(corrected.values())


def test_only_images_moved_by_user_are_labelled(tiny_model):
    placed = sort(tiny_model, "inbox", "out", 0.9).placed
    moved, renamed, edited = [
        Path(placement.destination) for placement in placed if placement.status == "filed"
    ][:3]
    target = Path("out", "park" if moved.parent.name == "city" else "city", moved.name)
    moved.rename(target)
    renamed.rename(renamed.with_name("mine.png"))
    Image.open(edited).rotate(90).save(edited)
    images, labels, unlabelled = load_sources("out", names=tiny_model.classes_)
    assert (images, labels, len(unlabelled)) == ([str(target)], [target.parent.name], 59)
    with collect_reports() as reports:
        assert load_dataset("out", "test")[0] == [str(target)]
    assert "59" in str(*reports)

    with pytest.raises(HolisticError, match=r"only unchecked predictions.*--checked"):
        load_sources("out")
    checked = load_sources("out", checked=True)
    assert len(checked.unlabelled) == len(read_images("out/_review")) == 60 - len(checked.images)

    Path("out/lake").rename("out/pond")
    assert load_sources("out", names=[*tiny_model.classes_, "pond"]).images == [str(target)]
    # The labels stay the same if the old directory reappears, or the new name becomes a class.
    classes = [*tiny_model.classes_[:-1], "pond"]
    sort(copy_pipeline(tiny_model, classes=classes), "inbox", "out", 0.999)
    Path("out/lake").mkdir()
    assert load_sources("out", names=[*tiny_model.classes_, "pond"]).images == [str(target)]


@pytest.mark.parametrize(
    ("operation", "call_count"), [("copyfile", 3), ("copyfile", 9), ("rename", 9)]
)
def test_interrupted_sort_resumes(tiny_model, monkeypatch, operation, call_count):
    sort(tiny_model, "inbox", "whole")
    module = shutil if operation == "copyfile" else os
    original_operation, countdown = getattr(module, operation), iter(range(call_count, -1, -1))

    def interrupt_operation(source, target):
        if not next(countdown):
            if operation == "copyfile":
                Path(target).write_bytes(b"half")
            raise KeyboardInterrupt
        original_operation(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(output_directory, "COMMIT_BATCH_SIZE", 7)
        patch.setattr(module, operation, interrupt_operation)
        with pytest.raises(KeyboardInterrupt):
            sort(tiny_model, "inbox", "out")
    sort(tiny_model, "inbox", "out")
    assert read_images("out") == read_images("whole")
    assert sorted(os.listdir("out")) == sorted(os.listdir("whole"))


@pytest.mark.parametrize("call_count", [2, 9])
def test_interrupted_reassignment_resumes(tiny_model, monkeypatch, call_count):
    for directory in ("whole", "out"):
        sort(tiny_model, "inbox", directory, 0.9999)
    sort(tiny_model, "inbox", "whole", 0.5)
    original_operation, countdown = os.rename, iter(range(call_count, -1, -1))

    def interrupt_operation(source, target):
        if not next(countdown):
            raise KeyboardInterrupt
        original_operation(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(output_directory, "COMMIT_BATCH_SIZE", 7)
        patch.setattr(os, "rename", interrupt_operation)
        with pytest.raises(KeyboardInterrupt):
            sort(tiny_model, "inbox", "out", 0.5)
    sort(tiny_model, "inbox", "out", 0.5)
    assert read_images("out") == read_images("whole")


def test_user_image_with_colliding_name_stays_labelled(tiny_model):
    pending = max(
        sort(tiny_model, "inbox", "out", 0.9999).placed, key=lambda placement: placement.probability
    )
    user_path = Path("out", pending.label, Path(pending.destination).name)
    Image.open(pending.path).rotate(90).save(user_path)
    placed = {
        placement.path: placement for placement in sort(tiny_model, "inbox", "out", 0.5).placed
    }
    assert Path(placed[pending.path].destination).read_bytes() == Path(pending.path).read_bytes()
    assert load_sources("out", names=tiny_model.classes_).images == [str(user_path)]


def test_output_does_not_record_source_paths(tiny_model):
    sort(tiny_model, os.path.abspath("inbox"), "out")
    with lock_manifest("out") as db:
        assert "inbox" not in repr(query_manifest(db)) + Path("out/sorted.html").read_text()


@pytest.mark.filterwarnings("ignore:.*differ only in case")
@pytest.mark.parametrize(
    "classes",
    [
        ["../up", "/etc", "..", "a\\b", "CON", "nul.txt"],
        ["_review", "_Review", "Sea", "sea", "sorted.html", ".hidden"],
        ["a/b", "a_b", "a:b", "é" * 200, "@eaDir", "<b>x "],
        ["train", "test", "val", "dev", "valid", "eval"],
    ],
)
def test_unsafe_class_names_round_trip_inside_output(tiny_model, classes):
    result = sort(copy_pipeline(tiny_model, classes=classes), "inbox", "out", 0)
    assert sorted(os.listdir()) == ["inbox", "out"]
    assert len({name.casefold() for name in os.listdir("out")}) == 6 + 3
    images, labels, _ = load_sources("out", checked=True)
    filed = {
        placement.destination: placement.label
        for placement in result.placed
        if placement.status == "filed"
    }
    assert dict(zip(images, labels, strict=True)) == filed
    assert "<b>x" not in Path(result.sheet).read_text()


@given(st.lists(st.text(min_size=1, max_size=300), max_size=5))
@example(
    ["a.JPG", "A.jpg", "a (2).jpg", "aux.jpg", ".jpg", "x.thm", "x.thm", "b. ", "é", "e\u0301"]
)
def test_allocated_names_are_unique_and_valid_on_windows(paths):
    allocator = NameAllocator([])
    allocated_names = [
        allocator.allocate_file_name(f"in/{path}_"[: -1 if path[-1] != "/" else None])
        for path in paths * 2
    ]
    assert len({name.casefold() for name in allocated_names}) == len(allocated_names)
    for name in allocated_names:
        assert not set(name) & set('<>:"/\\|?*\0')
        assert name.split(".")[0].lower() != "aux"
        assert name[-1] not in ". "
        assert not is_system_name(name)
        assert len(os.fsencode(name)) < 256


def test_existing_files_and_links_are_not_modified(tiny_model):
    Path("elsewhere").mkdir()
    Path("out/city").mkdir(parents=True)
    Path("out/coast").symlink_to(Path("elsewhere").resolve())
    Path("out/farm").write_text("mine")
    Path("out/city/0.png").write_text("mine too")
    shutil.copy("inbox/lake/0.png", "out/city/filed.png")
    assert sort(tiny_model, "inbox", "out", 0).left_alone == 1
    assert not os.listdir("elsewhere")
    assert Path("out/farm").read_text() + Path("out/city/0.png").read_text() == "minemine too"
    assert len(read_images("out/city")) > 5 < len(read_images("out/coast (2)"))

    Path("out/sorted.html").write_text("mine")
    with pytest.raises(HolisticError, match="not an earlier sorting sheet"):
        sort(tiny_model, "inbox", "out")


def test_output_inside_input_is_skipped(tiny_model):
    sort(tiny_model, "inbox", "inbox/a")
    Image.open("inbox/city/0.png").rotate(90).save("inbox/a/city/mine.png")
    second_result = sort(tiny_model, "inbox", "inbox/a")
    assert (second_result.placed, second_result.left_alone) == ([], 60)
    with collect_reports() as reports:
        assert sort(tiny_model, Path("inbox").glob("*"), "inbox/a").left_alone == 60
    assert "not sorted again" in str(*reports)


def test_invalid_arguments_raise_before_copying(tiny_model, monkeypatch):
    for arguments, message in [
        (("inbox", "inbox"), "use another directory"),
        (("inbox/city", "inbox"), "use another directory"),
        (("inbox", "inbox/city/0.png"), "not a directory"),
        (("inbox", "out", 95), "such as 0.95"),
        (("inbox", "out", float("nan")), "such as 0.95"),
        (([np.zeros((40, 40, 3))], "out"), "only files"),
        (([], "out"), "no usable image"),
    ]:
        with pytest.raises(HolisticError, match=message):
            sort(tiny_model, *arguments)
    assert os.listdir() == ["inbox"]
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2**20))
    with pytest.raises(HolisticError, match="1 MiB free"):
        sort(tiny_model, "inbox", "out")
    assert not read_images("out")


def test_locked_or_damaged_manifest_raises(tiny_model, monkeypatch):
    monkeypatch.setattr("holistic_jax.data.sort_manifest.LOCK_TIMEOUT_SECONDS", 0)
    Path("out").mkdir()
    with lock_manifest("out"), pytest.raises(HolisticError, match="being sorted now"):
        sort(tiny_model, "inbox", "out")
    Path("out", MANIFEST_FILE_NAME).write_text("nonsense" * 100)
    with pytest.raises(HolisticError, match=r"the sort manifest .* cannot be used"):
        load_sources("out")


def test_summary_reports_missing_held_out_predictions():
    result = sort(FORMAT_1 / "discriminative.holistic", FORMAT_1 / "photos", "out", 0.5)
    assert (result.labels, len(result.placed)) == (0, 6)
    assert "probabilities alone" in str(result)


def test_caption_model_sorts_by_top_tag(tiny_annotator):
    filed = [
        placement
        for placement in sort(tiny_annotator, "inbox", "out", 0.8).placed
        if placement.status == "filed"
    ]
    max_probabilities = tiny_annotator.predict_proba([placement.path for placement in filed]).max(1)
    np.testing.assert_allclose(
        [placement.probability for placement in filed], max_probabilities, rtol=1e-5
    )
    Path("words.csv").write_text(
        "path,labels\n"
        + "".join(f"inbox/city/{index}.png,{word}|f\n" for index, word in enumerate("abcde"))
    )
    with collect_reports() as reports:
        assert load_sources(["words.csv", "out"]).unlabelled == []
    assert "left out" in str(*reports)


def test_semi_supervised_fit_does_not_raise_probabilities(tiny_model, tiny_scenes):
    supervised_placements = sort(tiny_model, "inbox", "out").placed
    clone(tiny_model).fit(*tiny_scenes, unlabelled="out").save("model")
    for before, after in zip(
        supervised_placements, sort("model", "inbox", "again").placed, strict=True
    ):
        assert after.probability <= before.probability + 1e-4
        if after.label == before.label:
            assert after.probability == pytest.approx(before.probability, abs=1e-4)


def test_zero_shot_model_sorts_and_fits_one_correction(tiny_network):
    names = ["city", "coast", "farm"]
    model = ContextModel("siglip", weights=tiny_network("siglip")).fit(names=names)
    result = sort(model, "inbox/city", "out", 0)
    assert (result.filed, result.labels) == (10, 0)
    moved = Path(result.placed[0].destination)
    moved.rename(Path("out", "farm" if moved.parent.name == "city" else "city", moved.name))
    images, labels, unlabelled = load_sources("out", names=names)
    model.fit(images, labels, names=names, unlabelled=unlabelled)
    assert np.isnan(model.held_out_accuracy_)
    assert sort(model, "inbox/coast", "out", 0).filed == 10
    assert np.isfinite(model.cmn(images)).all()
