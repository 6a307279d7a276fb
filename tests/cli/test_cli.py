import csv
import io
import json
import os
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from holistic_jax import ContextModel
from holistic_jax.cli import run_command_line
from holistic_jax.cli.demo import SYNTHETIC_RECIPE, load_split
from holistic_jax.cli.options import LabelFileOptions
from holistic_jax.cli.output import write_rows
from holistic_jax.pipeline.serialisation import save_model
from holistic_jax.recipes import list_recipe_names

SMALL_RECIPE = "--recipe fast --set size=64 --set gaussians=8 --set max_patches=4000"
SPECIAL_NAMES = ["<b>x", "[red]x", "$x^$", "=1+1", 'a,"b', "\x1b[2Jx"]
PROGRAM = [sys.executable, "-m", "holistic_jax"]
IMAGE = "test/city/0.png"


class CommandResult(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def rows(self):
        assert self.status == 0, self.err
        return list(csv.DictReader(io.StringIO(self.out)))

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


@pytest.fixture(scope="module")
def template_directory(tmp_path_factory, tiny_scenes, tiny_unseen, tiny_model):
    directory = tmp_path_factory.mktemp("cli")
    lines = ["path,split,label,caption"]
    for split, (images, labels) in {"train": tiny_scenes, "test": tiny_unseen}.items():
        for index, (pixels, label) in enumerate(zip(images, labels, strict=True)):
            path = f"{split}/{label}/{index}.png"
            (directory / path).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(directory / path)
            lines.append(f"{path},{split},{label},{label}|park")
    (directory / "labels.csv").write_text("\n".join(lines))
    tiny_model.save(directory / "model")
    (directory / "truncated").write_bytes((directory / "model").read_bytes()[:-100])
    return directory


@pytest.fixture
def holistic(template_directory, tmp_path, monkeypatch, capsys):
    """Run a command line in this process, in a fresh copy of the images and their model."""
    monkeypatch.chdir(shutil.copytree(template_directory, tmp_path / "work"))

    def run_command(line, *extra):
        status = run_command_line([*line.split(), *extra])
        return CommandResult(status, *capsys.readouterr())

    return run_command


def read_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def test_help_and_version(holistic):
    names = "demo fit classify sort audit evaluate explain index search info compare reproduce"
    listing = holistic("").out
    for name in names.split():
        assert f"\n  {name} " in listing
        assert "--json" in holistic(name, "--help").out
    assert all(name in "".join(holistic("fit -h").out.split()) for name in list_recipe_names())
    assert holistic("--version").out == f"holistic-jax {version('holistic-jax')}\n"


def test_fit_uses_train_rows_and_prints_held_out_accuracy(holistic, tiny_model, tiny_unseen):
    (row,) = holistic(f"fit labels.csv -o new --json {SMALL_RECIPE}").json
    assert (row["model"], row["classes"], row["trained_on"]) == ("new", 6, 72)
    assert row["held_out_accuracy"] == pytest.approx(tiny_model.held_out_accuracy_)
    assert row["held_out_accuracy_low"] < row["held_out_accuracy"] <= row["held_out_accuracy_high"]
    images = tiny_unseen[0][:4]
    np.testing.assert_allclose(ContextModel.load("new").cmn(images), tiny_model.cmn(images))


def test_reused_appearance_keeps_its_concepts(holistic):
    Path("train/city").rename("train/town")
    assert holistic("fit train -o new --appearance model").rows[0]["classes"] == "6"
    labels = {
        layer: {row["label"] for row in holistic(f"classify new {IMAGE} --top 9 {layer}").rows}
        for layer in ("--layer=context", "--layer=appearance")
    }
    assert labels["--layer=context"] ^ labels["--layer=appearance"] == {"town", "city"}
    accuracy = holistic("evaluate new test --json").json[0]
    assert accuracy["context"] > 0
    assert accuracy["appearance"] is None


@pytest.mark.parametrize(("layer", "method"), [("context", "cmn"), ("appearance", "smn")])
def test_classify_matches_python(holistic, tiny_model, layer, method):
    rows = holistic(f"classify model test/lake --top 2 --layer {layer}").rows
    assert list(rows[0]) == ["path", "rank", "label", "probability", "unfamiliar"]
    assert len(rows) == 20
    for row in rows:
        (expected,) = getattr(tiny_model, method)([row["path"]])
        index = np.argsort(-expected)[int(row["rank"]) - 1]
        assert row["label"] == tiny_model.classes_[index]
        assert float(row["probability"]) == pytest.approx(expected[index], rel=1e-4)
        assert row["unfamiliar"] == str(tiny_model.unfamiliar([row["path"]])[0]).lower()


def test_invalid_files_are_reported_and_counted(holistic):
    Path("test/city/empty.jpg").touch()
    Path("test/city/page.jpg").write_text("<html>")
    result = holistic("classify model test/city missing.jpg")
    assert len(result.rows) == 10
    *reports, count = result.err.splitlines()
    named = [line.split(":")[0].removeprefix("skipped ") for line in reports]
    assert named == ["missing.jpg", "test/city/empty.jpg", "test/city/page.jpg"]
    assert count == "3 inputs skipped"


def test_no_usable_image_fails_and_preserves_existing_output(holistic):
    assert holistic(f"classify model {IMAGE} -o out.csv") == (0, "", "")
    before = read_files()
    assert holistic("classify model missing.jpg -o out.csv --force").status == 1
    assert holistic("classify model missing.jpg")[:2] == (1, "")
    assert read_files() == before


def test_corrupt_exif_prints_no_warning(holistic):
    Image.open(IMAGE).save("exif.jpg", exif=b"Exif\0\0II*\0\x08\0\0\0\x05\0\x12\x01")
    with pytest.warns(UserWarning, match="Corrupt EXIF"):
        Image.open("exif.jpg").close()
    result = holistic("classify model exif.jpg")
    assert (len(result.rows), result.err) == (1, "")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fit missing -o new", "missing: no such file or directory"),
        ("fit train/city -o new", "class"),
        ("fit train -o new --recipe best", "unknown recipe 'best'"),
        ("fit train -o new --set gausians=8", "did you mean 'gaussians'"),
        ("fit train -o new --set gaussians", "KEY=VALUE"),
        ("fit train -o new --seed -1", "--seed"),
        ("fit train", "--output"),
        ("fit train -o missing/new", "cannot be written"),
        ("fit train -o test", "is a directory"),
        ("fit labels.csv -o labels.csv", "one of the inputs"),
        (f"fit train -o {IMAGE}", "not a model"),
        ("fit train -o model --appearance model", "one of the inputs"),
        ("fit train -o new --appearance model --set gaussians=4", "reused appearance layer"),
        ("fit labels.csv -o new --label-column kind", "'kind'"),
        ("classify truncated test", "truncated: the model is"),
        ("classify labels.csv test", "not a holistic model"),
        ("classify model test --top 0", "--top"),
        ("classify model test -o labels.csv", "add --force"),
        ("classify model test -o missing/../labels.csv", "add --force"),
        ("classify model test -o x.xlsx", "specify a .csv or .json file"),
        ("classify model test -o model --force", "one of the inputs"),
        ("classify model test -o truncated --force", "not a CSV or JSON file"),
        (f"classify model test -o {IMAGE} --force", "specify a .csv or .json file"),
        ("classify model test -o sorted/", "copies no image; specify a .csv or .json file"),
        ("classify model test -o train", "copies no image; specify a .csv or .json file"),
        ("classify model test -o x.HTML", "'evaluate' and 'search' write .html pages"),
        ("fit train -o models/", "is a directory"),
        ("classify model test -o keywords.xmp", "cannot be written as .xmp"),
        ("classify model test -o labels.csv.GZ", "cannot be written as .gz"),
        ("classify model test -o new.CSV --json", "--json conflicts with .csv"),
        ("classify model test -o labels.7z", "cannot be written as .7z"),
        ("classify model test -o labels.h5", "cannot be written as .h5"),
        ("classify model test -o labels.sqlite3", "cannot be written as .sqlite3"),
        ("audit train -o issues.yaml", "cannot be written as .yaml"),
        ("evaluate model test -o scores.md", "cannot be written as .md"),
        ("compare train -o table.tex", "cannot be written as .tex"),
        ("search absent.index --concept lake -o hits.npy", "cannot be written as .npy"),
        ("fit train -o model.ONNX", "not a .onnx file"),
        ("demo -o report.PDF", "not a .pdf file"),
        ("index model test -o vectors.Parquet", "not a .parquet file"),
        ("sort model test -o sorted.tar.gz", "not a .gz file"),
        ("reproduce -o results.md", "not a .md file"),
        (f"classify model test -o {'x' * 300}", "cannot be written"),
        ("evaluate model test -o labels.csv", "add --force"),
        ("evaluate model labels.csv -o ./labels.csv --force", "one of the inputs"),
        ("compare train -o labels.csv", "add --force"),
        ("compare labels.csv -o labels.csv --force", "one of the inputs"),
        ("evaluate model test -o missing/report.html", "cannot be written"),
        (f"explain model {IMAGE} -o {IMAGE}", "one of the inputs"),
        (f"explain model {IMAGE} -o test/city/1.png", "not an earlier figure"),
        (f"explain model {IMAGE} -o why.doc", ".png"),
        ("explain model missing.jpg -o why.png", "missing.jpg: no such file"),
        ("demo missing", "missing: no such file"),
        ("demo -o labels.csv", "not an earlier report"),
        ("demo --label-column kind", "requires a CSV"),
    ],
)
def test_invalid_input_prints_one_line_before_decoding_images(holistic, monkeypatch, line, message):
    monkeypatch.setattr("holistic_jax.features.stream.map_in_threads", pytest.fail)
    before = read_files()
    status, out, err = holistic(line)
    assert status in (1, 2)
    assert (out, len(err.splitlines())) == ("", 1), err
    assert err.startswith("error: ")
    assert message in err
    assert read_files() == before


@pytest.mark.parametrize("name", ["out.csv", "out.json", "out"])
def test_existing_output_is_overwritten_only_with_force(holistic, name):
    assert holistic(f"classify model {IMAGE} -o {name}").status == 0
    Path(name).write_text(corrected := Path(name).read_text().replace("false", "true"))
    assert "--force" in holistic(f"classify model test/lake -o {name}").err
    assert Path(name).read_text() == corrected
    assert holistic(f"classify model test/lake -o {name} --force").status == 0
    assert Path(name).read_text().count("test/lake/") == 10


@pytest.mark.parametrize("command", ["evaluate model", "compare"])
def test_force_does_not_overwrite_label_file_in_data_directory(holistic, command):
    shutil.copy("labels.csv", "metadata.csv")
    before = read_files()
    assert "one of the inputs" in holistic(f"{command} . -o metadata.csv --force").err
    assert read_files() == before


def test_evaluate_agrees_with_classify(holistic):
    predictions = holistic("classify model test").rows
    pairs = [(Path(row["path"]).parent.name, row["label"]) for row in predictions]
    rows = holistic("evaluate model labels.csv --json").json
    metrics = {(row["metric"], row["label"], row["taken_for"]): row["context"] for row in rows}
    assert metrics["accuracy", "", ""] == pytest.approx(np.mean([a == b for a, b in pairs]))
    assert metrics["class_accuracy", "lake", ""] == pairs.count(("lake", "lake")) / 10
    assert all(metrics["confusions", a, b] == pairs.count((a, b)) for a, b in pairs if a != b)


def test_evaluate_multilabel_excludes_training_image(holistic):
    Image.open("train/city/0.png").save(IMAGE, "BMP")  # other bytes, the same pixels
    result = holistic("evaluate model labels.csv --label-column caption -o report.html")
    metrics = {row["metric"]: row["context"] for row in result.rows}
    assert {"precision", "recall", "f1", "n_plus"} < metrics.keys()
    assert (metrics["images"], metrics["images_left_out"]) == ("59", "1")
    assert f"skipped {IMAGE}: the model was trained on this image" in result.err
    assert "1 used in training" in Path("report.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("suffix", "start"), [("png", b"\x89PNG"), ("svg", b"<?"), ("pdf", b"%PDF")]
)
def test_explain_writes_figure_and_accepts_it_as_output(holistic, tiny_model, suffix, start):
    rows = holistic(f"explain model {IMAGE} -o why.{suffix} --json").json
    assert rows[0]["label"] == tiny_model.predict([IMAGE])[0]
    assert Path(f"why.{suffix}").read_bytes().startswith(start)
    assert "truncated: the model is" in holistic(f"explain truncated {IMAGE} -o why.{suffix}").err


def test_demo_uses_split_column(holistic, tiny_model, tiny_unseen):
    accuracy = holistic(f"demo labels.csv --json {SMALL_RECIPE}").json[0]
    assert accuracy["context"] == pytest.approx(tiny_model.score(*tiny_unseen))
    assert "Search by example" in Path("holistic-report.html").read_text("utf-8")


def test_demo_splits_directory(holistic):
    (training, test), _ = load_split("train", LabelFileOptions(), seed=0)
    assert sorted([*training[0], *test[0]]) == sorted(map(str, Path("train").glob("*/*")))
    assert [[Path(path).parent.name] for path in test[0]] == test[1]


def test_context_improves_accuracy_in_synthetic_demo(holistic):
    accuracy = holistic("demo --json").json[0]
    assert accuracy["context"] > max(0.8, accuracy["appearance"] + 0.1)
    page = Path("holistic-report.html").read_text("utf-8")
    assert "synthetic" in page
    assert f"Recipe: {SYNTHETIC_RECIPE} with" in page


def test_special_characters_are_escaped_in_each_format(holistic, tiny_model, monkeypatch):
    save_model(
        replace(tiny_model.pipeline_, classes=SPECIAL_NAMES, concepts=SPECIAL_NAMES), "special"
    )
    for name in SPECIAL_NAMES:
        shutil.copy(IMAGE, name)
    rows = holistic("classify special --top 6 --json", *SPECIAL_NAMES).json
    assert {row["path"] for row in rows} == {row["label"] for row in rows} == set(SPECIAL_NAMES)
    rows = holistic("classify special --top 6", *SPECIAL_NAMES).rows
    assert {row["label"] for row in rows} ^ set(SPECIAL_NAMES) == {"=1+1", "'=1+1"}
    assert all(os.path.isfile(row["path"]) and row["path"][0] != "=" for row in rows)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    table = holistic("classify special --top 6", *SPECIAL_NAMES).out
    assert all(table.count(f"{name}  ") == 12 for name in [*SPECIAL_NAMES[:5], r"\x1b[2Jx"])


@pytest.mark.parametrize("name", ["rows.csv", "rows.json"])
def test_rows_preserve_special_values(tmp_path, name):
    path, rows = tmp_path / name, [("caf\udce9\r\n猫", np.float32(-0.1), np.nan)]
    for batch in ([], rows, rows * 2):
        write_rows(["path", "score", "gap"], batch, as_json=False, output=str(path))
    with path.open(encoding="utf-8", errors="surrogateescape", newline="") as file:
        _, last = json.load(file) if name == "rows.json" else csv.DictReader(file)
    assert (last["path"], str(last["score"]), last["gap"] or None) == (rows[0][0], "-0.1", None)


@pytest.mark.parametrize(
    ("arguments", "reader", "options"),
    [
        ("metadata.jsonl", "read_json", {"lines": True}),
        ("rows.NDJSON --json", "read_json", {"lines": True}),
        ("rows.Json", "read_json", {}),
        ("rows.txt --json", "read_json", {}),
        ("rows.TSV", "read_csv", {"sep": "\t"}),
        ("rows.txt", "read_csv", {}),
        ("run.2027-01-10", "read_csv", {}),
        ("threshold-0.95 --json", "read_json", {}),
        ("rows.v2", "read_csv", {}),
        ("tmp.XkqLwBzRfa", "read_csv", {}),
    ],
)
def test_output_suffix_selects_the_row_format(holistic, arguments, reader, options):
    shutil.copy(IMAGE, path := 'a,"b\t猫.png')
    expected = pd.DataFrame(holistic("classify model --top 2 --json", path).json)
    assert holistic(f"classify model --top 2 -o {arguments}", path).status == 0
    actual = getattr(pd, reader)(arguments.split()[0], **options)
    pd.testing.assert_frame_equal(actual, expected)


def test_rows_are_streamed(capsys):
    def generate_rows():
        yield ["first"]
        assert capsys.readouterr().out == "name\nfirst\n"
        yield ["second"]

    write_rows(["name"], generate_rows(), as_json=False)


def test_classify_avoids_heavy_imports_and_repairs_compilation_cache(holistic, tmp_path):
    env = {key: value for key, value in os.environ.items() if "CACHE" not in key}
    env |= {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    shutil.copy(IMAGE, name := os.fsdecode(b"caf\xe9.png") if sys.platform == "linux" else "a.png")

    def run_classify(**extra):
        command = [*PROGRAM, "classify", "model", name]
        return subprocess.run(command, capture_output=True, check=True, env=env | extra)

    first = run_classify(PYTHONPROFILEIMPORTTIME="1")
    assert first.stdout.splitlines()[1].startswith(os.fsencode(name) + b",1,")
    imported = {line.split()[-1] for line in first.stderr.decode().splitlines()}
    assert "jax" in imported
    assert not imported & {"sklearn", "matplotlib", "numpyro", "scipy.stats", "rich"}
    entries = list((tmp_path / "cache").rglob("*-cache"))
    assert entries
    for entry in entries:
        entry.write_bytes(b"corrupt")
    unusable = {"JAX_COMPILATION_CACHE_DIR": "labels.csv/cache"}
    for result in (run_classify(), run_classify(**unusable)):
        assert (result.stdout, result.stderr) == (first.stdout, b"")
    assert all(entry.read_bytes() != b"corrupt" for entry in entries)


def start_long_run(*options):
    command = [*PROGRAM, "classify", "model", *[IMAGE] * 5000, *options]
    env = {"XDG_CACHE_HOME": os.path.abspath("../cache"), **os.environ}
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=env)


def test_interrupt_leaves_no_file(holistic):
    before = read_files()
    with start_long_run("-o", "out.csv") as process:
        while process.poll() is None and not any(map(has_content, Path().glob(".*.part"))):
            time.sleep(0.01)
        process.terminate()  # handled as Ctrl-C is, which a background job ignores
        assert process.communicate(timeout=300) == (b"", b"")
    assert process.returncode == 130
    assert read_files() == before


def test_ctrl_c_during_garbage_collection_is_not_lost(run_python):
    program = """
        import gc, signal, time
        from holistic_jax.cli.interrupts import exit_on_interrupt

        signal.signal(signal.SIGINT, signal.default_int_handler)
        with exit_on_interrupt():
            gc.callbacks.append(lambda *_: gc.callbacks.clear() or signal.raise_signal(2))
            gc.collect()
            for _ in range(3000):
                time.sleep(0.01)
            print("continued", flush=True)
    """
    result = run_python(program, status=130)
    assert (result.stdout, result.stderr) == ("", "")


def test_interrupt_in_native_code_exits_and_removes_temporary_files(run_python, tmp_path):
    program = """
        import hashlib, signal, sys, threading
        from holistic_jax.cli.interrupts import exit_on_interrupt
        from holistic_jax.storage.outputs import write_atomically

        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.alarm(30)
        with exit_on_interrupt(), write_atomically(sys.argv[1]) as temporary_path:
            temporary_path.touch()
            threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
            hashlib.pbkdf2_hmac("sha256", b"", b"", 2**31 - 1)  # minutes in one native call
    """
    result = run_python(program, tmp_path / "out.csv", status=130)
    assert (result.stderr, os.listdir(tmp_path)) == ("", [])


def has_content(path):
    try:
        return path.stat().st_size > 0
    except FileNotFoundError:  # the file that probes whether the directory is writable
        return False


def test_closed_pipe_prints_no_error(holistic):
    with start_long_run() as process:
        assert process.stdout.readline().startswith(b"path,")
        process.stdout.close()
        assert process.stderr.read() == b""
