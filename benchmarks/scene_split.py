"""The Scene-15 job: learn from 100 images a class, and label the rest."""

import csv
from collections import defaultdict
from pathlib import Path
from statistics import mean

from benchmarks.datasets import get_data_path
from benchmarks.timing import ProcessResult, create_temporary_directory, run_holistic
from holistic_jax.data.dataset import load_dataset
from holistic_jax.data.splits import split_per_class


class SceneSplit:
    """Seed 0's split, as a label `file` and the `y_true` of its test rows.

    `step` subsamples the training and the test images.
    """

    def __init__(self, step: int = 1) -> None:
        paths, labels = load_dataset(get_data_path("scene15"))
        train, test = (side[::step] for side in split_per_class(labels, None, 0))
        self.y_true = {Path(paths[i]).resolve(): str(labels[i]) for i in test}
        self.file = create_temporary_directory() / "split.csv"
        with self.file.open("w", newline="", encoding="utf-8") as file:
            rows = csv.writer(file)
            rows.writerow(["path", "label", "split"])
            rows.writerows([paths[i], labels[i], "train"] for i in train)
            rows.writerows([path, label, "test"] for path, label in self.y_true.items())

    def run_command_line(self, recipe: str, cache: Path) -> ProcessResult:
        model = create_temporary_directory() / "model.holistic"
        fit = run_holistic("fit", self.file, "-o", model, "--recipe", recipe, cache=cache)
        classify = run_holistic("classify", model, *self.y_true, cache=cache)
        seconds, cpu = fit.seconds + classify.seconds, fit.cpu + classify.cpu
        return ProcessResult(seconds, max(fit.gib, classify.gib), classify.output, cpu)

    def compute_accuracy(self, run: ProcessResult) -> float:
        """The mean over classes, in percent, of a run that printed `path` and `label` as CSV."""
        rows = csv.DictReader(run.output.splitlines())
        predicted = {Path(row["path"]).resolve(): row["label"] for row in rows}
        hits = defaultdict(list)
        for path, label in self.y_true.items():
            hits[label].append(predicted[path] == label)
        return 100 * float(mean(map(mean, hits.values())))
