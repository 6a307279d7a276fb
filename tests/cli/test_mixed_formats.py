"""The commands accept a directory of mixed image formats with a `metadata.csv` file."""

import csv
import io
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
from PIL import Image

from holistic_jax.cli import run_command_line

SMALL_RECIPE = "--recipe fast --set size=64 --set gaussians=8 --set max_patches=4000"
SUFFIXES = "HEIC", "avif", "JPG", "png"


def save_image(pixels, path, transparent_value):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".png":
        pixels = np.dstack([pixels, np.full(pixels.shape[:2], 255, np.uint8)])
        pixels[:12] = transparent_value, transparent_value, transparent_value, 0
    image = Image.fromarray(pixels)
    if path.suffix == ".HEIC":
        pillow_heif.from_pillow(image).save(path, quality=90, enc_params={"preset": "ultrafast"})
    else:
        image.save(path, quality=90, speed=10)


@pytest.fixture
def run_csv_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run_command(line):
        status = run_command_line(line.split())
        out, err = capsys.readouterr()
        assert (status, "skipped" in err) == (0, False), err
        return list(csv.DictReader(io.StringIO(out)))

    return run_command


def test_commands_accept_mixed_formats_with_metadata_file(run_csv_command, tiny_scenes):
    expected = {}
    for index, (pixels, label) in enumerate(zip(*tiny_scenes, strict=True)):
        path = Path(f"images/part{index % 3}/{index}.{SUFFIXES[index % 4]}")
        save_image(pixels, path, transparent_value=0)
        expected[path] = label
    lines = (f"{path.relative_to('images')},{label}" for path, label in expected.items())
    Path("images/metadata.csv").write_text("\n".join(["file_name,label", *lines]))

    [fitted] = run_csv_command(f"fit images -o model {SMALL_RECIPE}")
    assert (fitted["classes"], fitted["trained_on"]) == ("6", "72")
    predicted = {
        Path(row["path"]): row["label"] for row in run_csv_command("classify model images")
    }
    assert predicted.keys() == expected.keys()
    for suffix in SUFFIXES:
        assert (
            np.mean(
                [
                    predicted[file] == expected[file]
                    for file in expected
                    if file.suffix[1:] == suffix
                ]
            )
            > 0.8
        )

    assert run_csv_command("index model images -o index")[0]["added"] == "72"
    hits = run_csv_command("search index --concept lake -k 5")
    assert [expected[Path(hit["path"])] for hit in hits] == ["lake"] * 5
    for transparent_value in (0, 200):
        save_image(tiny_scenes[0][3], Path(f"{transparent_value}.png"), transparent_value)
    first, second = (
        [hit["path"] for hit in run_csv_command(f"search index {n}.png")] for n in (0, 200)
    )
    assert first == second
    assert Path(first[0]) == Path("images/part0/3.png")
