"""Model files round-trip exactly, and loading rejects incomplete or foreign files."""

import json
import os
import pickle
import resource
import signal

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from sklearn.base import clone

from holistic_jax import ContextModel, HolisticError
from holistic_jax.features import dinov2
from holistic_jax.pipeline.serialisation import compute_model_id
from holistic_jax.storage import model_file
from holistic_jax.storage.model_file import check_model_output


@pytest.fixture
def model_path(tiny_model, tmp_path):
    tiny_model.save(path := tmp_path / "scenes.holistic")
    return path


def read_metadata(path):
    with safe_open(path, "numpy") as file:
        return file.metadata()


def get_load_error(path, **options):
    with pytest.raises(HolisticError) as caught:
        ContextModel.load(path, **options)
    message = str(caught.value)
    assert message.startswith(f"{path}: ")
    assert "\n" not in message
    return message


def test_moved_model_predicts_identically_in_a_new_process_without_unpickling(
    tiny_model, tiny_unseen, model_path, run_python, tmp_path
):
    np.save(tmp_path / "images.npy", images := tiny_unseen[0][::10])
    program = """
        import sys, numpy as np
        from holistic_jax import ContextModel
        sys.addaudithook(lambda event, _: event == "pickle.find_class" and print(event))
        model = ContextModel.load(sys.argv[1])
        print(*model.classes_)
        np.save(sys.argv[2], model.cmn(np.load(sys.argv[2])))
    """
    result = run_python(program, model_path.rename(tmp_path / "移動 1"), tmp_path / "images.npy")
    assert result.stdout.split() == tiny_model.classes_.tolist()
    np.testing.assert_array_equal(np.load(tmp_path / "images.npy"), tiny_model.cmn(images))


def test_class_names_round_trip(tiny_model, tiny_scenes, model_path):
    names = ["$x^$", "007", "<b>x", "=1+1", 'a,"b', "café 猫\udce9"]
    clone(tiny_model).fit(tiny_scenes[0], np.repeat(names, 12)).save(model_path)
    assert ContextModel.load(model_path).classes_.tolist() == names


def test_a_loaded_model_keeps_its_settings_and_identity(tiny_model, tiny_scenes, model_path):
    loaded, expected = ContextModel.load(model_path), compute_model_id(tiny_model.pipeline_)
    assert loaded.recipe_ == tiny_model.recipe_
    assert compute_model_id(loaded.pipeline_) == expected
    assert compute_model_id(clone(loaded).fit(*tiny_scenes).pipeline_) == expected


def test_truncated_or_modified_file_raises(model_path):
    content = model_path.read_bytes()
    for length in (3, 8, 100, len(content) // 2, len(content) - 1):
        model_path.write_bytes(content[:length])
        assert "damaged" in get_load_error(model_path)
    for changed in (
        content[:-9] + bytes([content[-9] ^ 1]) + content[-8:],
        content.replace(b"lake", b"lane"),
    ):
        model_path.write_bytes(changed)
        assert "checksum" in get_load_error(model_path)


def test_newer_format_error_suggests_an_upgrade(model_path):
    save_file(
        load_file(model_path), model_path, read_metadata(model_path) | {"format_version": "3"}
    )
    assert "format 3, but this release reads up to format 2; upgrade" in get_load_error(model_path)


def test_other_files_are_not_models(tiny_model, tmp_path):
    (tmp_path / "pickle").write_bytes(pickle.dumps(tiny_model))
    save_file({"weight": np.ones(3)}, tmp_path / "network")
    (tmp_path / "empty").touch()
    causes = {"pickle": "not a holistic", "network": "not a holistic", "empty": "is empty"}
    for name, cause in (causes | {"absent": "no such file", "": "a directory"}).items():
        assert cause in get_load_error(tmp_path / name)


def test_a_full_disk_leaves_the_old_model(tiny_hcm, model_path):
    original, limits = model_path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        with pytest.raises(HolisticError, match=r"scenes\.holistic cannot be written"):
            tiny_hcm.save(model_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (model_path.read_bytes(), list(model_path.parent.iterdir())) == (original, [model_path])


def test_an_interrupted_save_leaves_the_old_model(tiny_hcm, model_path, monkeypatch):
    def raise_interrupt(descriptor):
        raise KeyboardInterrupt

    original = model_path.read_bytes()
    monkeypatch.setattr(os, "fsync", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        tiny_hcm.save(model_path)
    assert (model_path.read_bytes(), list(model_path.parent.iterdir())) == (original, [model_path])


def test_kill_during_save_leaves_the_old_model(model_path, run_python):
    original = model_path.read_bytes()
    program = """
        import resource, signal, sys
        from holistic_jax.pipeline.serialisation import load_model, save_model
        pipeline = load_model(sys.argv[1])
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # exceeding RLIMIT_FSIZE now kills
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
        save_model(pipeline, sys.argv[1])
    """
    run_python(program, model_path, status=-signal.SIGXFSZ)
    assert model_path.read_bytes() == original
    assert [part.stat().st_size for part in model_path.parent.glob(".*.part")] == [10_000]


def test_a_model_is_replaced_through_a_link_and_keeps_its_permissions(tiny_hcm, model_path):
    model_path.chmod(0o600)
    (link := model_path.with_name("latest")).symlink_to(model_path)
    tiny_hcm.save(link)
    assert link.is_symlink()
    assert model_path.stat().st_mode & 0o777 == 0o600
    assert ContextModel.load(model_path).recipe_ == tiny_hcm.recipe_


def test_no_other_file_is_overwritten(tiny_model, tmp_path):
    (tmp_path / "labels.csv").write_text("path,label\n")
    save_file({"weight": np.ones(3)}, tmp_path / "model.safetensors")
    for path in list(tmp_path.iterdir()):
        original = path.read_bytes()
        with pytest.raises(HolisticError, match="exists and is not a model"):
            tiny_model.save(path)
        assert path.read_bytes() == original


def test_check_model_output_rejects_unusable_paths(model_path, monkeypatch):
    monkeypatch.chdir(model_path.parent)
    os.mkfifo("pipe")
    os.link(model_path, "alias")
    causes = {
        "absent/model": "absent/model cannot be written .its directory does not exist",
        "scenes.holistic/model": "cannot be written",
        "x" * 300: "cannot be written",
        "alias": "one of the inputs",
        "pipe": "not a model",
        ".": "is a directory",
        "new/": "is a directory",
        "": "not a valid file name",
        "a\0": "not a valid file name",
    }
    for path, cause in causes.items():
        with pytest.raises(HolisticError, match=cause):
            check_model_output(path, model_path)
    assert sorted(os.listdir()) == ["alias", "pipe", "scenes.holistic"]


def test_a_model_too_large_to_load_is_not_saved(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(model_file, "MAX_BYTES", 1000)
    with pytest.raises(HolisticError, match="larger than the limit"):
        tiny_model.save(tmp_path / "model")
    assert not any(tmp_path.iterdir())


def test_dinov2_model_accepts_moved_weights_and_rejects_different_ones(
    tiny_network, tiny_scenes, tiny_unseen, tmp_path
):
    model = ContextModel("dinov2", weights=tiny_network("old/small"), max_patches=1000)
    model.fit(*tiny_scenes).save(path := tmp_path / "model")
    moved, images = ContextModel.load(path, weights=tiny_network("new/small")), tiny_unseen[0][:3]
    np.testing.assert_array_equal(moved.cmn(images), model.cmn(images))
    assert compute_model_id(moved.pipeline_) == compute_model_id(model.pipeline_)
    tuned = tiny_network("tuned")
    assert f"other weights than those in {tuned!r}" in get_load_error(path, weights=tuned)


def test_only_default_weights_are_downloaded_implicitly(model_path, monkeypatch, tmp_path):
    def record_download(name, _, revision):
        downloads.append((name, revision))
        raise ConnectionError

    def write_model_with_weights(weights):
        contents = model_file.unpack_model(model_path.read_bytes())
        recipe = json.dumps({"features": "dinov2", "weights": weights})
        path.write_bytes(model_file.pack_model(contents.add_metadata(recipe=recipe)))

    downloads, hub, path = [], pytest.importorskip("huggingface_hub"), tmp_path / "naming"
    monkeypatch.setattr(hub, "hf_hub_download", record_download)
    monkeypatch.setattr(hub, "try_to_load_from_cache", lambda *_, **__: None)
    write_model_with_weights("someone/anything")
    assert "'someone/anything', which are not downloaded by default" in get_load_error(path)
    assert not downloads
    get_load_error(path, weights="someone/anything")
    write_model_with_weights(dinov2.CHECKPOINT.name)
    get_load_error(path)
    assert downloads == [("someone/anything", None), dinov2.CHECKPOINT[:2]]


def test_the_same_fit_gives_the_same_bytes(tiny_model, tiny_scenes, model_path):
    clone(tiny_model).fit(*tiny_scenes).save(refit_path := model_path.with_name("again"))
    assert refit_path.read_bytes() == model_path.read_bytes()


def test_file_without_a_newer_setting_keeps_its_model_id(tiny_model, model_path):
    contents = model_file.unpack_model(model_path.read_bytes())
    recipe = json.loads(contents.metadata["recipe"])
    del recipe["regions"]
    model_path.write_bytes(model_file.pack_model(contents.add_metadata(recipe=json.dumps(recipe))))
    loaded = ContextModel.load(model_path)
    assert loaded.recipe_ == tiny_model.recipe_
    assert compute_model_id(loaded.pipeline_) == compute_model_id(tiny_model.pipeline_)
