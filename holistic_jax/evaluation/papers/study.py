"""Experiments with results cached on disk, and the page sections that are built from them.

A table builder takes a `Study` and an entry of `published.toml`, and returns a `Section`. It
defines its experiments, calls `require_experiments`, and reads their results.
"""

import hashlib
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import count, takewhile
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from holistic_jax.evaluation.papers.datasets import Dataset
from holistic_jax.recipes import Recipe, load_recipe
from holistic_jax.recipes.recipe import APPEARANCE_KEYS
from holistic_jax.storage.outputs import write_atomically

Measurements = dict[str, Any]
TableSpecification = dict[str, Any]  # an entry of published.toml, plus the top-level keys
PACKAGE_DIRECTORY = Path(__file__).parents[2]


@cache
def compute_code_checksum() -> str:
    """Hash the package's source, which can change while its version does not."""
    paths = filter(Path.is_file, sorted(PACKAGE_DIRECTORY.rglob("*.py")))
    return hashlib.sha256(b"\0".join(map(Path.read_bytes, paths))).hexdigest()[:16]


@dataclass(frozen=True, eq=False)
class Experiment:
    """One call of `measure(split, **options)`, cached in a file that is named by `cache_key`.

    `measure` returns `Measurements`, or a figure if its name starts with `draw_`.
    """

    measure: Callable[..., Any]
    data: Dataset
    seed: int
    recipe: Recipe
    options: Mapping[str, Any]
    stem: Path

    @property
    def cache_key(self) -> dict[str, Any]:
        """The inputs that determine the result, apart from the seed and `measure`."""
        return {
            "code": compute_code_checksum(),
            "data": self.data.checksum,
            "recipe": self.recipe.settings,
            "options": self.options,
        }

    @cached_property
    def path(self) -> Path:
        """The result file."""
        digest = hashlib.sha256(json.dumps(self.cache_key, sort_keys=True).encode()).hexdigest()
        suffix = "png" if self.measure.__name__.startswith("draw_") else "json"
        return Path(f"{self.stem}-{self.seed}-{self.measure.__name__}-{digest[:16]}.{suffix}")

    @property
    def result(self) -> Measurements:
        """The cached measurements."""
        return dict(json.loads(self.path.read_bytes())["result"])

    @property
    def is_finished(self) -> bool:
        """Whether a valid result file exists. A corrupt file counts as missing."""
        try:
            return self.path.is_file() and (self.path.suffix == ".png" or bool(self.result))
        except ValueError, LookupError, TypeError:
            return False

    def run(self, split: object) -> Any:
        """Run the experiment on a `SplitContext`."""
        return self.measure(split, **self.options)

    def save_result(self, result: Measurements | Figure) -> None:
        """Write `result` to `path` atomically."""
        with write_atomically(self.path) as path:
            if isinstance(result, Figure):
                result.savefig(path, format="png")
            else:
                path.write_text(json.dumps({**self.cache_key, "result": result}))


class UnfinishedExperimentsError(Exception):
    """Raised by a table builder. `args` holds the experiments that have no result yet."""


def require_experiments(*groups: Iterable[Experiment]) -> None:
    """Raise `UnfinishedExperimentsError` unless every experiment is finished."""
    if missing := [item for group in groups for item in group if not item.is_finished]:
        raise UnfinishedExperimentsError(*missing)


class Study(NamedTuple):
    """The data sets and options of one `reproduce` call."""

    data: Mapping[str, Dataset]
    splits: int
    settings: Mapping[str, Any]  # overrides for every recipe
    directory: Path  # holds the result files

    def define_experiment(
        self, measure: Callable[..., Any], data: str, recipe: str, **settings: Any
    ) -> Experiment:
        """Define an experiment on the first split.

        Appearance settings change the recipe; the others are passed to `measure`. Settings equal to
        the recipe's are dropped, so that equivalent experiments share one result.
        """
        appearance = {key: value for key, value in settings.items() if key in APPEARANCE_KEYS}
        base_recipe = load_recipe(recipe, **{**self.settings, **appearance})
        options = {
            key: value
            for key, value in settings.items()
            if key not in appearance and value != base_recipe.settings.get(key)
        }
        return Experiment(measure, self.data[data], 0, base_recipe, options, self.directory / data)

    def repeat_on_splits(self, first: Experiment) -> list[Experiment]:
        """Return the experiment on each requested split, and on any further finished splits."""
        if first.data.in_training:
            return [first]
        experiments = (replace(first, seed=seed) for seed in count())
        return list(takewhile(lambda run: run.seed < self.splits or run.is_finished, experiments))


class Section(NamedTuple):
    """One section of the results page: a table, figures, or both."""

    title: str
    note: str
    columns: Sequence[str] = ()
    rows: Sequence[Sequence[object]] = ()
    figures: Mapping[str, Figure | Path] = {}  # by caption

    def to_markdown(self) -> str:
        """Format the title, note and table."""
        lines = [self.columns, ["---"] * len(self.columns), *self.rows] if self.columns else []
        table = "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)
        return "\n\n".join(filter(None, [f"## {self.title}", self.note, table]))
