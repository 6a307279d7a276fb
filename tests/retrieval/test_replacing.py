"""Model replacement yields the same index as a fresh build, and loses no data if it fails."""

import json
import os
import shutil
from itertools import count
from pathlib import Path

import numpy as np
import pytest
from sklearn.base import clone

from holistic_jax import ContextModel, HolisticError, HolisticWarning, Index, collect_reports
from holistic_jax.retrieval import directories, index_file, model_replacement, updating

pytestmark = pytest.mark.filterwarnings("ignore:.*unfamiliar")
IMAGE_COUNT = 12


@pytest.fixture(scope="module")
def other_model(tiny_model, tiny_scenes):
    return clone(tiny_model).fit(tiny_scenes[0], [name.upper() for name in tiny_scenes[1]][::-1])


def assert_matches_fresh_index(index, model, query, visual=False, atol=1e-6):
    fresh = Index("fresh.index", model)
    fresh.update(index.paths(), visual=visual)
    for space in ["context", "semantic", *["visual"] * visual]:
        actual, expected = (
            sorted(searched_index.search(query, k=IMAGE_COUNT, space=space))
            for searched_index in (Index(index.path), fresh)
        )
        assert [hit.path for hit in actual] == [hit.path for hit in expected]
        np.testing.assert_allclose(
            [hit.score for hit in actual], [hit.score for hit in expected], atol=atol
        )


def test_cli_replaces_model_without_paths(index, other_model, image_paths, run_cli):
    index.update("photos", visual=True)
    other_model.save("m.holistic")
    command = "index", "m.holistic", "-o", "x.index"
    assert "--replace-model" in run_cli(*command, "photos", status=1).err
    assert "PATH" in run_cli(*command, status=2).err
    (summary,) = json.loads(run_cli(*command, "--replace-model", "--json").out)
    assert (summary["photos"], summary["unchanged"]) == (IMAGE_COUNT, IMAGE_COUNT)
    assert_matches_fresh_index(Index("x.index"), other_model, image_paths[0], visual=True)
    with pytest.raises(HolisticError, match="another model"):
        index.search(image_paths[0])


def test_cli_adds_mixtures_without_paths(index, other_model, image_paths, run_cli):
    other_model.save("m.holistic")
    run_cli("index", "m.holistic", "-o", "x.index", "--replace-model", "--visual")
    assert (
        len(Index("x.index").search(image_paths[0], k=IMAGE_COUNT, space="visual")) == IMAGE_COUNT
    )


def test_same_extractor_reads_no_image(
    text_model, tiny_scenes, image_paths, unindexed_images, decoded_sources
):
    supervised_model = clone(text_model).fit(*tiny_scenes)
    Index("x.index", text_model).update("photos")
    os.rename("photos", "away")
    decoded_sources.clear()
    index = Index("x.index", supervised_model, replace_model=True)
    assert decoded_sources == []
    os.rename("away", "photos")
    assert_matches_fresh_index(index, supervised_model, unindexed_images[0], atol=0.03)


def test_new_extractor_stores_reusable_means(index, text_model, image_paths, decoded_sources):
    Index("x.index", text_model, replace_model=True)
    assert len(decoded_sources) == IMAGE_COUNT
    renamed = Index("x.index", clone(text_model).fit(names=["gh", "ij"]), replace_model=True)
    assert (len(renamed.search(concepts="gh", k=IMAGE_COUNT)), len(decoded_sources)) == (
        IMAGE_COUNT,
        IMAGE_COUNT,
    )
    coarser = clone(text_model).set_params(resolution=0.5).fit(names=["gh", "ij"])
    Index("x.index", coarser, replace_model=True)
    assert len(decoded_sources) == 2 * IMAGE_COUNT


@pytest.mark.filterwarnings("ignore:too few images")
@pytest.mark.parametrize(
    ("settings", "expected_read_count"), [({"ridge": 1}, 0), ({"bfloat16": False}, IMAGE_COUNT)]
)
@pytest.mark.parametrize("has_hash_only", [False, True])
def test_means_are_reused_only_with_equal_extractor_settings(
    tiny_network,
    tiny_scenes,
    image_paths,
    decoded_sources,
    settings,
    expected_read_count,
    has_hash_only,
):
    model = ContextModel("dinov2", weights=tiny_network("dinov2"), resolution=1)
    images, labels = (values[::4] for values in tiny_scenes)
    Index("x.index", model.fit(images, labels)).update("photos")
    if has_hash_only:  # as release 0.2.0 wrote it
        with index_file.open_index("x.index") as db, index_file.begin_transaction(db):
            index_file.put_settings(db, features=model.pipeline_.extractor.load_weights())
    replacement = clone(model).set_params(**settings).fit(images, labels)
    decoded_sources.clear()
    Index("x.index", replacement, replace_model=True)
    assert len(decoded_sources) == expected_read_count


def test_interrupted_replacement_resumes(
    index, other_model, image_paths, decoded_sources, monkeypatch
):
    def interrupt_sixth_call(file, has_changed=updating.PendingFile.has_changed):
        if next(call_numbers) == 6:
            raise KeyboardInterrupt
        return has_changed(file)

    call_numbers = count(1)
    before = index.search(concepts="city", k=IMAGE_COUNT)
    monkeypatch.setattr(updating, "COMMIT_BATCH_SIZE", 4)
    monkeypatch.setattr(updating.PendingFile, "has_changed", interrupt_sixth_call)
    with pytest.raises(KeyboardInterrupt):
        Index("x.index", other_model, replace_model=True)
    assert Index("x.index").search(concepts="city", k=IMAGE_COUNT) == before
    assert index.update("photos").unchanged == IMAGE_COUNT
    decoded_sources.clear()
    replaced = Index("x.index", other_model, replace_model=True)
    assert set(map(os.fspath, decoded_sources)) == set(image_paths[4:])
    assert_matches_fresh_index(replaced, other_model, image_paths[0])


def test_stale_images_are_dropped_unless_disk_is_unmounted(index, other_model, image_paths):
    os.rename("photos", "away")
    with pytest.raises(HolisticError, match=r"all those in photos are missing.*was not replaced"):
        Index("x.index", other_model, replace_model=True)
    assert index.paths() == image_paths
    os.rename("away", "photos")
    os.remove(image_paths[0])
    shutil.copy(image_paths[2], image_paths[1])
    with pytest.warns(HolisticWarning, match="2 images were deleted, moved or changed"):
        replaced = Index("x.index", other_model, replace_model=True)
    assert replaced.paths() == image_paths[2:]


def test_unmount_during_replacement_retains_images(index, other_model, image_paths, monkeypatch):
    def unmount_and_stage(
        self, stage_from_images=model_replacement.ModelReplacement._stage_from_images
    ):
        os.rename("photos", "away")
        stage_from_images(self)

    monkeypatch.setattr(model_replacement.ModelReplacement, "_stage_from_images", unmount_and_stage)
    with pytest.raises(HolisticError, match="mount their disk"):
        Index("x.index", other_model, replace_model=True)
    assert index.paths() == image_paths


def test_unreadable_image_aborts_replacement(index, other_model, image_paths, monkeypatch):
    def deny_one_path(path, compute_content_id=directories.compute_content_id):
        if path.endswith(b"park/0.bmp"):
            raise HolisticError("permission denied")
        return compute_content_id(path)

    monkeypatch.setattr(directories, "compute_content_id", deny_one_path)
    with pytest.raises(HolisticError, match=r"such as photos/park/0\.bmp"):
        Index("x.index", other_model, replace_model=True)
    assert index.paths() == image_paths


def test_concurrent_replacement_aborts_update(index, other_model, image_paths, monkeypatch):
    def replace_model(files):
        Index("x.index", other_model, replace_model=True)
        return iter(files)

    os.utime(image_paths[0])
    monkeypatch.setattr(updating.IndexUpdate, "_reuse_entries", staticmethod(replace_model))
    with pytest.raises(HolisticError, match="replaced the index's model"):
        index.update("photos")


def test_replacement_adds_embeddings_to_format_1(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(
        shutil.copytree(Path(__file__).parents[1] / "fixtures/format-1", tmp_path / "a")
    )
    paths = Index("photos.index").paths()
    with collect_reports():
        index = Index("photos.index", tiny_model, replace_model=True)
        assert index.paths() == paths
        assert index.search(paths[0])[0][:2] == (paths[0], pytest.approx(2, abs=1e-3))
        assert_matches_fresh_index(index, tiny_model, paths[0])
