"""`holistic index --remove`."""

import json
import os
import re
import shlex
import shutil
from pathlib import Path

import pytest

from holistic_jax import Index
from holistic_jax.pipeline import serialisation


def test_remove_needs_neither_the_model_nor_the_files(index, image_paths, run_cli, monkeypatch):
    monkeypatch.setattr(serialisation, "deserialise_model", pytest.fail)
    shutil.rmtree("photos/city")
    options = "--remove", "./photos/city/", "--remove", image_paths[-1], "--remove", "photos/la"
    output = run_cli("index", "-o", "x.index", *options, "--json")
    expected = {"photos": 9, "added": 0, "changed": 0, "unchanged": 9, "removed": 3}
    assert json.loads(output.out) == [expected]
    assert "skipped photos/la: not in the index" in output.err
    assert index.paths() == image_paths[2:-1]
    assert os.path.exists(image_paths[-1])


@pytest.mark.parametrize("is_combined", [False, True])
def test_replace_model_advises_a_working_command(
    index, text_model, image_paths, run_cli, is_combined
):
    index.update(shutil.copytree("photos/city", "old images"))
    Path("old images/0.bmp").write_bytes(Path("old images/0.bmp").read_bytes() + b"\0")
    index.update("old images")
    shutil.rmtree("old images")
    text_model.save("new.holistic")
    replace_command = "index", "new.holistic", "-o", "x.index", "--replace-model"
    advice = re.search("holistic (index .*) -o INDEX", run_cli(*replace_command, status=1).err)
    remove_command = shlex.split(advice[1])
    if is_combined:
        run_cli(*replace_command, *remove_command[1:])
    else:
        run_cli(*remove_command, "-o", "x.index")
        run_cli(*replace_command)
    assert Index("x.index", text_model).paths() == image_paths


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("--remove photos/city photos/lake -o x.index", 1, "one path each time"),
        ("--remove photos --replace-model -o x.index", 2, "MODEL"),
        ("-o x.index", 2, "PATH"),
        ("--remove absent -o x.index", 1, "matches none of the 12 images"),
        ("--remove photos -o absent.index", 1, "no such file"),
        ("--remove photos --remove= -o x.index", 1, "not a valid file name"),
    ],
)
def test_invalid_remove_changes_nothing(index, image_paths, run_cli, arguments, status, message):
    assert message in run_cli("index", *arguments.split(), status=status).err
    assert (index.paths(), sorted(os.listdir())) == (image_paths, ["photos", "x.index"])


def test_remove_accepts_nested_and_dangling_links(tiny_model, image_paths):
    os.rename("photos/city", "external")
    os.symlink("../external", "photos/city")
    os.symlink("photos", "link")
    index = Index("x.index", tiny_model)
    index.update("link")
    assert index.remove("photos/city") == 2
    shutil.rmtree("photos")
    assert index.remove("link") == 10
