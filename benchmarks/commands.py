"""The CPU time of each command and method, in a new process with an empty compilation cache.

The recipe is `fast`, and the images are 10 and 100 of each of twenty of Corel's CDs.
"""

import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.datasets import get_data_path, write_label_file
from benchmarks.splits import load_collection
from benchmarks.table import Row
from benchmarks.timing import create_temporary_directory, run_holistic, run_python
from holistic_jax.data.dataset import load_dataset

COLUMNS = "What", "Command line", "Python", "Most growth", "Target"
FIT = "fit --recipe fast -o {new}"
# A command line, if there is one, and the same in Python.
JOBS = {
    "Fit": (f"{FIT} {{images}}", "fast().fit(X, y).save(new)"),
    "Fit captions": (f"{FIT} {{captions}}", "fast().fit(*h.load_dataset(captions))"),
    "Fit unlabelled images too": (
        f"{FIT} {{few}} --unlabelled {{images}}",
        "fast().fit(*h.load_dataset(few), unlabelled=X)",
    ),
    "Fit a logistic normal": (
        f"{FIT} {{images}} --set context=logistic-normal",
        "fast(context='logistic-normal').fit(X, y)",
    ),
    "Fit by SVI": (f"{FIT} {{images}} --set inference=svi", "fast(inference='svi').fit(X, y)"),
    "Tags": ("classify {tagger} {images} --tags", "h.ContextModel.load(tagger).tags(X)"),
    "Evaluate": (
        "evaluate {model} {images}",
        "from holistic_jax.evaluation import evaluate; evaluate(h.ContextModel.load(model), X, y)",
    ),
    "Sort": ("sort {model} {images} -o {new}", "h.sort(model, [images], new)"),
    "Audit": ("audit {images} --recipe fast", "h.audit(X, y, 'fast')"),
    "Index": ("index {model} {images} -o {new}", "h.Index(new, model).update([images])"),
    "Search": ("search {index} {one} --not 1", "h.Index(index).search(one, without=['1'])"),
    "Replace an index's model": (
        "index {tagger} {images} -o {index} --replace-model",
        "h.Index(index, model, replace_model=True).update([images])",
    ),
    "Info": ("info {index}", None),
    "`transform`": (None, "h.ContextModel.load(model).transform(X)"),
    "`VisualWords`": (None, "from holistic_jax.baselines import *; VisualWords().fit_transform(X)"),
    "`ContextClassifier`": (None, "h.ContextClassifier().fit(P, y).predict(P)"),
    "The same without labels": (None, "h.ContextClassifier().fit(P).predict(P)"),
    "The same by SVI": (None, "h.ContextClassifier(inference='svi').fit(P, y).sample_proba(P)"),
    "The same by NUTS": (None, "h.ContextClassifier(inference='nuts').fit(P, y).sample_proba(P)"),
}
PREAMBLE = """
import functools, numpy as np, holistic_jax as h
fast = functools.partial(h.ContextModel, "fast")
X, y = h.load_dataset(images)
P = np.load(rows)
"""


def measure_rows() -> Iterator[Row]:
    sizes = [write_inputs(10), write_inputs(100)]
    for description, (command, program) in JOBS.items():
        times = np.array([measure_cpu_seconds(command, program, files) for files in sizes]).T
        cells = ("" if np.isnan(few) else f"{few:.1f} s; {many:.1f} s" for few, many in times)
        yield Row(
            description, *cells, f"{np.nanmax(times[:, 1] / times[:, 0]):.1f}×", "at most 11×"
        )


def measure_cpu_seconds(
    command: str | None, program: str | None, files: dict[str, str]
) -> list[float]:
    seconds = [np.nan, np.nan]
    if command:
        names = files | {"new": str(create_temporary_directory() / "new")}
        seconds[0] = run_holistic(*(word.format(**names) for word in command.split())).cpu
    if program:
        names = files | {"new": str(create_temporary_directory() / "new")}
        seconds[1] = run_python("-c", f"globals().update({names}){PREAMBLE}{program}").cpu
    return seconds


def write_inputs(per_class: int) -> dict[str, str]:
    """Class directories, label files, probability rows, an index, and models of other images."""
    corel, directory = load_collection("C50"), create_temporary_directory()
    words = dict(
        zip(
            *load_dataset(get_data_path("corel5k/captions.csv"), label_column="labels"), strict=True
        )
    )
    cds = [np.flatnonzero(corel.labels == name) for name in np.unique(corel.labels)]
    for number, rows in enumerate(cds[:20]):
        (class_directory := directory / "images" / str(number)).mkdir(parents=True)
        for row in rows[:per_class]:
            shutil.copy(corel.images[row], class_directory)
    images, labels = load_dataset(directory / "images")
    originals = [corel.images[row] for rows in cds[:20] for row in rows[:per_class]]
    other_examples = [
        (corel.images[row], n) for n, rows in enumerate(cds[20:40]) for row in rows[:15]
    ]

    def write_captions(paths: list[str]) -> Path:
        return write_label_file(
            (path, "|".join(map(str, words[path]))) for path in paths if path in words
        )

    noise = np.random.default_rng(0).gamma(0.5, size=(len(labels), 20))
    odds = noise * (1 + 9 * np.eye(20)[np.unique(labels, return_inverse=True)[1]])
    np.save(directory / "rows.npy", odds / odds.sum(1, keepdims=True))
    files = {
        **{name: directory / name for name in ("images", "model", "tagger", "index")},
        "rows": directory / "rows.npy",
        "one": images[0],
        "captions": write_captions(originals),
        "few": write_label_file(list(zip(images, labels, strict=True))[::3]),
    }
    run_holistic("fit", write_label_file(other_examples), "--recipe", "fast", "-o", files["model"])
    run_holistic(
        "fit",
        write_captions([path for path, _ in other_examples]),
        "--recipe",
        "fast",
        "-o",
        files["tagger"],
    )
    run_holistic("index", files["model"], files["images"], "-o", files["index"])
    return {name: str(path) for name, path in files.items()}
