"""Runs each unfinished experiment of the requested tables once, and writes the results page."""

import os
import shutil
import tomllib
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from holistic_jax.errors import HolisticError, check_count
from holistic_jax.evaluation.compare import MAX_SPLITS
from holistic_jax.evaluation.compare.methods import Job, run_jobs
from holistic_jax.evaluation.papers import classification, figures, rules, search, timings
from holistic_jax.evaluation.papers.datasets import load_corel_datasets, load_scene_datasets
from holistic_jax.evaluation.papers.split_context import open_split_context
from holistic_jax.evaluation.papers.study import (
    Experiment,
    Section,
    Study,
    TableSpecification,
    UnfinishedExperimentsError,
)
from holistic_jax.recipes import load_recipe
from holistic_jax.storage.inputs import FilePath
from holistic_jax.storage.outputs import check_output, write_atomically
from holistic_jax.training.training_set import MAX_IMAGES

PAPER_TRAIN_PER_CLASS = 100
HEADING = "# The papers' results beside ours"
PREFACE = (
    "HCM is *Holistic Context Models for Visual Recognition*, and QBCE is *Query by Contextual "
    "Example*. Accuracy is in %, as the mean ± the standard deviation over splits. "
    "A quoted value is one that the paper takes from another."
)
DEFAULT_NOTICE = (
    "Only the rows of hcm-printed and qbce-printed have the papers' settings. "
    "The other recipes have changes that the table 'steps' lists."
)
TABLES: dict[str, Callable[[Study, TableSpecification], Section]] = {
    "hcm": classification.build_accuracy_table,
    "printed": classification.build_accuracy_table,
    "steps": classification.build_grid_table,
    "table1": classification.build_entropy_table,
    "table2": classification.build_grid_table,
    **dict.fromkeys(("table3", "table4", "table5"), classification.build_accuracy_table),
    **dict.fromkeys(("topics", "hierarchical", "jpeg"), classification.build_accuracy_table),
    "baselines": classification.build_accuracy_table,
    "rules": rules.build_rules_table,
    "figure10": classification.build_mixture_size_figure,
    "gaussians": classification.build_losses_table,
    **dict.fromkeys(("figure11", "figure12", "figure12-corel"), figures.build_figure_section),
    "figure13": search.build_search_table,
    "timings": timings.build_timings_table,
    "qbce": search.build_search_table,
    **dict.fromkeys(("qbce-printed", "qbce-printed-corel"), search.build_interpretations_table),
    "qbce-figures": figures.build_figure_section,
}
# The other tables use the scene categories.
COREL_TABLES = "table5", "figure12-corel", "figure13", "qbce-printed-corel"


def reproduce(
    folder: FilePath,
    tables: Sequence[str] = (),
    *,
    scene15: FilePath | None = None,
    corel5k: FilePath | None = None,
    splits: int = 1,
    train_per_class: int = PAPER_TRAIN_PER_CLASS,
    settings: Mapping[str, Any] | None = None,
) -> dict[str, Section]:
    """Reproduce tables and figures of the papers, and write `results.md` in `folder`.

    Experiments with a cached result are not run again. The page also includes every other table
    whose experiments are finished.

    Parameters
    ----------
    folder : str or path-like
        The output directory: new, empty, or the output of an earlier call.
    tables : sequence of str, default=()
        Keys of `TABLES`. By default, all tables whose data is given.
    scene15 : str or path-like, default=None
        The 15 scene categories, one directory each.
    corel5k : str or path-like, default=None
        A CSV file of Corel5k with the columns path, split, cd and labels.
    splits : int, default=1
        The number of random splits, at most 100. The HCM paper uses 6.
    train_per_class : int, default=100
        Training images per scene class, and images sampled per Corel tag.
    settings : mapping, default=None
        Overrides for every recipe.

    Returns
    -------
    dict of str to Section
        The requested tables, each with `title`, `note`, `columns`, `rows` and `figures`.

    Raises
    ------
    HolisticError
        If an experiment fails. The other results and the page are still written.
    """
    sources = {name: corel5k if name in COREL_TABLES else scene15 for name in TABLES}
    available = [name for name, source in sources.items() if source is not None]
    requested = _validate_table_names([tables] if isinstance(tables, str) else tables, available)
    check_count("splits", splits, 1, MAX_SPLITS)
    check_count("train_per_class", train_per_class, 1, MAX_IMAGES)
    overrides = load_recipe("hcm", **settings or {}).request.changes
    data = {} if scene15 is None else load_scene_datasets(scene15, train_per_class)
    data |= {} if corel5k is None else load_corel_datasets(corel5k, train_per_class)
    study = Study(data, splits, overrides, _create_experiment_directory(folder))
    page = Path(folder, "results.md")
    check_output(page, "a page of results", lambda path: HEADING.encode() in path.read_bytes())

    failure_count = _run_experiments(build_sections(requested, study)[1])
    sections, _ = build_sections(available, study._replace(splits=1))
    _write_page(page, format_settings_notice(overrides, train_per_class), sections)
    if failure_count:
        count = f"{failure_count} experiment{'s' * (failure_count > 1)}"
        raise HolisticError(f"{count} failed; the other results are in {folder}")
    return {name: sections[name] for name in requested}


def format_settings_notice(settings: Mapping[str, Any], train_per_class: int) -> str:
    """Describe how the settings of a run differ from those of the papers."""
    if train_per_class != PAPER_TRAIN_PER_CLASS:
        settings = {**settings, "train_per_class": train_per_class}
    listing = ", ".join(f"{name}={value}" for name, value in settings.items())
    return f"These are not the papers' settings: {listing}." if listing else DEFAULT_NOTICE


def build_sections(
    names: Iterable[str], study: Study
) -> tuple[dict[str, Section], list[Experiment]]:
    """Return the finished tables, and the experiments that the other tables require."""
    published = tomllib.loads(Path(__file__).with_name("published.toml").read_text("utf-8"))
    sections, missing = {}, list[Experiment]()
    for name in names:
        try:
            sections[name] = TABLES[name](study, published | published.get(name, {}))
        except UnfinishedExperimentsError as unfinished:
            missing += unfinished.args
    return sections, missing


def _validate_table_names(tables: Sequence[str], available: list[str]) -> list[str]:
    names = list(dict.fromkeys(name.strip().lower() for name in tables))
    for name in names:
        if name not in TABLES:
            raise HolisticError(f"unknown table {name!r}; choose {', '.join(TABLES)}")
        if name not in available:
            option = "--corel5k" if name in COREL_TABLES else "--scene15"
            raise HolisticError(f"{name} requires {option}")
    if not available:
        raise HolisticError("no data; pass --scene15, --corel5k or both")
    return names or available


def _create_experiment_directory(output: FilePath) -> Path:
    """Create the directory of result files. Raise if `output` has unrelated files."""
    directory = Path(output, "experiments")
    try:
        if not directory.is_dir() and directory.parent.exists() and os.listdir(output):
            raise HolisticError(f"{output} contains other files; it must be new or empty")
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise HolisticError(f"{output} cannot be written ({error.strerror})") from None
    return directory


def _run_experiments(experiments: Iterable[Experiment]) -> int:
    """Run the experiments in order of seed, grouped by split context, and count the failures."""
    missing = {item.path.name: item for item in sorted(experiments, key=lambda item: item.seed)}
    jobs = []
    for name, item in missing.items():
        all_patches = item.measure in classification.PATCH_READING_MEASURES
        jobs.append(Job(name, (item.data, item.recipe, item.seed, all_patches), item.run))
    for name, result, error in run_jobs(jobs, lambda setup: open_split_context(*setup)):
        if not error:
            missing.pop(name).save_result(result)
    return len(missing)


def _write_page(page: Path, notice: str, sections: Mapping[str, Section]) -> None:
    parts = [HEADING, PREFACE, f"**{notice}**"]
    for name, section in sections.items():
        parts.append(section.to_markdown())
        for number, (caption, figure) in enumerate(section.figures.items(), 1):
            file_name = f"{name}-{number}.png"
            with write_atomically(page.with_name(file_name)) as path:
                if isinstance(figure, Path):
                    shutil.copyfile(figure, path)
                else:
                    figure.savefig(path, format="png")
            parts.append(f"![{caption}]({file_name})\n\n*{caption}*")
    with write_atomically(page) as path:
        path.write_text("\n\n".join(parts) + "\n", "utf-8")
