"""Every command that reads DATA accepts the options that disambiguate a label file."""

from pathlib import Path

import pytest

from holistic_jax import HolisticError
from holistic_jax.cli import run_command_line
from holistic_jax.data import dataset

OPTIONS = ["--path-column=scan", "--label-column=tags", "--label-separator= ", "--images=images"]


@pytest.mark.parametrize(
    "line", ["fit x.csv -o new", "evaluate model x.csv", "demo x.csv", "compare x.csv"]
)
def test_options_select_columns_separator_and_image_directory(line, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("x.csv").write_text("path,scan,label,tags\nq,1,q,sea sky\nq,2,q,sky\n")
    for path in map(Path, ["images/1.jpg", "images/2.jpg", "small/1.jpg"]):
        path.parent.mkdir(exist_ok=True)
        path.write_text(str(path))
    examples = []

    def stop_after_reading(paths, labels, keys):
        examples.extend(zip(map(Path, paths), labels, strict=True))
        raise HolisticError("stop after reading")

    monkeypatch.setattr(dataset, "merge_duplicates", stop_after_reading)
    monkeypatch.setattr("holistic_jax.cli.evaluate.load_model", lambda *_: None)
    assert run_command_line([*line.split(), *OPTIONS]) == 1
    assert examples == [(Path("images/1.jpg"), ["sea", "sky"]), (Path("images/2.jpg"), ["sky"])]
