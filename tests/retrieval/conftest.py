from pathlib import Path

import pytest
from PIL import Image

from holistic_jax import ContextModel, Index
from holistic_jax.cli import run_command_line
from holistic_jax.features import stream
from holistic_jax.features.stream import load_image
from holistic_jax.retrieval.updating import Changes


@pytest.fixture
def unindexed_images(tiny_unseen):
    """Images that are not in `image_paths`."""
    return tiny_unseen[0][1::5]


@pytest.fixture
def image_paths(tiny_unseen, tmp_path, monkeypatch):
    """Two images of each class under `photos/`, in the working directory `home`."""
    (tmp_path / "home").mkdir()
    monkeypatch.chdir(tmp_path / "home")
    paths = [f"photos/{label}/{number % 2}.bmp" for number, label in enumerate(tiny_unseen[1][::5])]
    for pixels, path in zip(tiny_unseen[0][::5], paths, strict=True):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)
    return paths


@pytest.fixture
def index(tiny_model, image_paths):
    index = Index("x.index", tiny_model)
    assert index.update("photos") == Changes(added=len(image_paths))
    return index


@pytest.fixture
def decoded_sources(monkeypatch):
    """The image sources decoded since this fixture was set up."""
    sources = []

    def record_load(extractor, source):
        sources.append(source)
        return load_image(extractor, source)

    monkeypatch.setattr(stream, "load_image", record_load)
    return sources


@pytest.fixture
def run_cli(capsys):
    def run_command(*arguments, status=0):
        assert run_command_line(arguments) == status, capsys.readouterr().err
        return capsys.readouterr()

    return run_command


@pytest.fixture(scope="session")
def text_model(tiny_network):
    """A model with a text encoder, whose weights are random."""
    return ContextModel("siglip", weights=tiny_network("siglip")).fit(names=["ab", "cd", "ef"])
