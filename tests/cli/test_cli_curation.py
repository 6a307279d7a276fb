"""The `sort`, `audit` and `info` commands, and the sort-correct-refit loop."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from holistic_jax.cli import run_command_line
from holistic_jax.cli.fit import suggest_improvements

SMALL_RECIPE = "--recipe fast --set size=64 --set gaussians=8 --set max_patches=4000"
FORMAT_1 = Path(__file__).parents[1] / "fixtures/format-1"


@pytest.fixture
def holistic(tmp_path, monkeypatch, capsys, tiny_model, tiny_scenes, tiny_unseen):
    """Run a command and return its JSON. Standard error is stored in the attribute `stderr`."""
    monkeypatch.chdir(tmp_path)
    for directory, (images, labels) in {"labelled": tiny_scenes, "inbox": tiny_unseen}.items():
        for index, (pixels, label) in enumerate(zip(images, labels, strict=True)):
            Path(directory, label).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(Path(directory, label, f"{index}.png"))
    tiny_model.save("model")

    def run_command(line, *extra, status=0):
        assert run_command_line([*line.split(), *map(str, extra), "--json"]) == status
        out, run_command.stderr = capsys.readouterr()
        return json.loads(out or "null")

    return run_command


def parse_info_rows(rows):
    return {(row["fact"], row["label"]): row["value"] for row in rows}


def test_sort_correct_fit_and_sort_again(holistic, tiny_model):
    rows = holistic("sort model inbox -o sorted --precision 0.97")
    assert "72 held-out labels" in holistic.stderr
    (initial,) = holistic(f"fit labelled sorted -o next {SMALL_RECIPE}")
    assert (initial["trained_on"], initial["unlabelled"], initial["held_out_photos"]) == (
        72,
        60,
        72,
    )
    assert initial["held_out_accuracy"] == pytest.approx(tiny_model.held_out_accuracy_)

    pending = next(row for row in rows if row["status"] != "filed")
    shutil.move(pending["destination"], Path("sorted", Path(pending["path"]).parent.name))
    (row,) = holistic(f"fit labelled sorted -o next {SMALL_RECIPE}")
    assert (row["trained_on"], row["unlabelled"], row["held_out_photos"]) == (73, 59, 73)
    second_rows = holistic("sort next inbox -o sorted")
    assert pending["path"] not in {row["path"] for row in second_rows}
    assert len(list(Path("sorted").rglob("*.png"))) == 60


def test_formula_like_destination_is_escaped_as_path(holistic, capsys):
    assert run_command_line(["sort", "model", "inbox/city", "-o", "@sorted"]) == 0
    destination = capsys.readouterr().out.splitlines()[1].split(",")[1]
    assert destination.startswith("./@sorted")
    assert Path(destination).exists()


def test_audit_writes_issues_as_rows_and_html(holistic):
    mislabelled = str(shutil.move(min(Path("labelled/city").iterdir()), "labelled/coast/<b>.png"))
    shutil.copy(original := min(Path("labelled/farm").iterdir()), "labelled/lake/duplicate.png")
    rows = holistic("audit labelled --model model -o page.html")
    assert list(rows[0]) == ["path", "problem", "label", "suggested", "score", "other"]
    assert (rows[0]["path"], rows[0]["other"]) == ("labelled/lake/duplicate.png", str(original))
    assert (mislabelled, "coast", "city") in [(r["path"], r["label"], r["suggested"]) for r in rows]
    page = Path("page.html").read_text()
    assert "&lt;b&gt;.png" in page
    assert page.count("<img") == len(rows) + 1
    holistic("audit labelled --model model --recipe fast", status=1)


def test_info_describes_model_and_index(holistic, tiny_model):
    model = parse_info_rows(holistic("info model"))
    assert (model["recipe", ""], model["setting", "gaussians"]) == ("fast", 8)
    assert [model["class_photos", name] for name in tiny_model.classes_] == [12] * 6
    accuracies = [model["class_accuracy", name] for name in tiny_model.classes_]
    assert np.mean(accuracies) == pytest.approx(model["held_out_accuracy", ""])
    assert f"72 labelled images, held-out accuracy {np.mean(accuracies):.0%}" in repr(tiny_model)

    holistic("index model inbox/city -o index")
    index = parse_info_rows(holistic("info index"))
    assert index.items() >= (model | {("kind", ""): "index"}).items()
    assert index["indexed_photos", ""] == index["indexed_in", str(Path("inbox/city"))] == 10
    for path in ("missing", "inbox", min(Path("inbox/city").iterdir())):
        holistic("info", path, status=1)
        assert holistic.stderr.startswith(f"error: {path}: ")


@pytest.mark.parametrize("name", ["kernel.holistic", "photos.index"])
def test_info_reads_format_1_without_weights_and_leaves_missing_values_null(holistic, name):
    info = parse_info_rows(holistic("info", FORMAT_1 / name))
    assert (info["format", ""], info["classes", ""]) == (1, 6)
    assert info["held_out_accuracy", ""] is info["class_photos", "city"] is None
    assert "no held-out predictions" in holistic.stderr


def test_low_accuracy_produces_suggestions(tiny_model):
    pipeline = tiny_model.pipeline_
    held_out = pipeline.training_metadata.held_out_predictions
    for log_probabilities, is_inaccurate in (
        (held_out.targets - 1.0, False),
        (-1.0 * held_out.targets, True),
    ):
        metadata = pipeline.training_metadata._replace(
            held_out_predictions=held_out._replace(log_probabilities=log_probabilities)
        )
        suggestions = suggest_improvements(replace(pipeline, training_metadata=metadata))
        assert ("--recipe dinov2" in suggestions) == is_inaccurate
