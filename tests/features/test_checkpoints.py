"""Downloads go to a mock of the hub client, and to a temporary cache directory."""

import errno
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path
from unittest.mock import Mock

import pytest

from holistic_jax.errors import HolisticError
from holistic_jax.features import dinov2, siglip

huggingface_hub = pytest.importorskip("huggingface_hub")
constants = pytest.importorskip("huggingface_hub.constants")

EXTRACTORS = [dinov2.Dinov2, siglip.Siglip]
COMMIT = "a" * 40


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    loaders = dinov2.load_network, siglip.load_vision_tower
    for loader in loaders:
        loader.cache_clear()
    yield tmp_path / "hub"
    for loader in loaders:
        loader.cache_clear()


@pytest.fixture(autouse=True)
def download(monkeypatch):
    mock = Mock(side_effect=ConnectionError)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", mock)
    return mock


def add_snapshot(cache_directory, repository, commit, network_directory):
    root = cache_directory / f"models--{repository.replace('/', '--')}"
    (root / "refs").mkdir(parents=True)
    (root / "refs" / "main").write_text(commit)
    return shutil.copytree(network_directory, root / "snapshots" / commit)


def assert_raises_before_download(extractor, expected_message, download, recwarn):
    with pytest.raises(HolisticError, match=expected_message):
        extractor.load_weights()
    download.assert_not_called()
    assert not [warning for warning in recwarn if "fetching" in str(warning.message)]


@pytest.mark.parametrize("extractor_type", EXTRACTORS)
def test_offline_mode_is_reported(extractor_type, monkeypatch, download, recwarn):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_raises_before_download(extractor_type(), "unset HF_HUB_OFFLINE", download, recwarn)


def test_cache_path_that_is_a_file_is_reported(cache_directory, download, recwarn):
    cache_directory.touch()
    expected_message = f"cannot write .* cache {cache_directory} .*set HF_HUB_CACHE"
    assert_raises_before_download(dinov2.Dinov2(), expected_message, download, recwarn)


def test_read_only_cache_is_reported(monkeypatch, download, recwarn):
    error = OSError(errno.EROFS, os.strerror(errno.EROFS))  # root ignores permission bits
    monkeypatch.setattr(tempfile, "TemporaryFile", Mock(side_effect=error))
    assert_raises_before_download(dinov2.Dinov2(), error.strerror, download, recwarn)


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EACCES])
def test_write_error_during_download_is_reported(download, code):
    download.side_effect = OSError(code, os.strerror(code))
    with pytest.raises(HolisticError, match=f"cannot write .*{os.strerror(code)}"):
        dinov2.Dinov2("owner/network").load_weights()


def test_missing_tokenizers_package_is_reported(monkeypatch, download, recwarn):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    assert_raises_before_download(siglip.Siglip(), r"tokenizers.*\[siglip\]", download, recwarn)


@pytest.mark.parametrize("offline", [False, True])
@pytest.mark.parametrize(
    ("extractor_type", "checkpoint"),
    [(dinov2.Dinov2, dinov2.CHECKPOINT), (siglip.Siglip, siglip.CHECKPOINT)],
)
def test_cached_pinned_weights_load_without_config(
    extractor_type, checkpoint, offline, cache_directory, tiny_network, monkeypatch, download
):
    directory = tiny_network(checkpoint.extra)
    add_snapshot(cache_directory, checkpoint.name, checkpoint.revision, directory)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    assert (
        extractor_type().load_weights(allow_download=False)
        == extractor_type(directory).load_weights()
    )
    download.assert_not_called()


def test_config_is_downloaded_at_the_commit_of_the_weights(cache_directory, tiny_network, download):
    snapshot = add_snapshot(cache_directory, "owner/network", COMMIT, tiny_network("dinov2"))

    def write_config(repository, file, revision):
        Path(snapshot, file).write_text(json.dumps({"num_attention_heads": 4}))
        return str(snapshot / file)

    download.side_effect = write_config
    assert dinov2.Dinov2("owner/network").network.transformer.config.head_width == 16
    download.assert_called_once_with("owner/network", "config.json", revision=COMMIT)


def test_cached_unpinned_weights_load_if_config_download_fails(cache_directory, tiny_network):
    directory = tiny_network("dinov2")
    add_snapshot(cache_directory, "owner/network", COMMIT, directory)
    assert (
        dinov2.Dinov2("owner/network").load_weights(allow_download=False)
        == dinov2.Dinov2(directory).load_weights()
    )
