"""Arguments, options and option groups that several commands share."""

import atexit
import inspect
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields, is_dataclass
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from holistic_jax.errors import HolisticError
from holistic_jax.storage.inputs import MISSING_MESSAGE
lazy from holistic_jax.data.directories import has_image_suffix
lazy from holistic_jax.evaluation.compare.specification import parse_settings_with_program
lazy from holistic_jax.parallel.processes import distributed
lazy from holistic_jax.recipes import Recipe, load_recipe, parse_setting

MODEL_HELP = "A model file from 'holistic fit'."
DATA_HELP = "A directory of class directories, or a CSV file of paths and labels."
PATHS_HELP = "Image files or directories."
_RECIPE_FILES = Path(__file__).parents[1].glob("recipes/*.toml")  # an import would start JAX
_RECIPE_HELP = f"{', '.join(sorted(path.stem for path in _RECIPE_FILES))}, or a TOML file."

Model = Annotated[str, Argument(metavar="MODEL", help=MODEL_HELP)]
Data = Annotated[str, Argument(metavar="DATA", help=DATA_HELP)]
Paths = Annotated[list[str], Argument(metavar="PATH...", help=PATHS_HELP)]
Weights = Annotated[
    str | None, Option(metavar="DIR", help="Pretrained weights. Default: the Hugging Face cache.")
]
Settings = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Override a recipe setting. Repeatable."),
]
AsJson = Annotated[bool, Option("--json", help="Write JSON instead of a table or CSV.")]
Seed = Annotated[int, Option(min=0, max=2**32 - 1, metavar="N", help="Random seed.")]


def build_output_option(metavar: str, description: str) -> Any:
    """Return the declaration of `-o`. An output does not have to be readable."""
    return Option("-o", "--output", metavar=metavar, readable=False, help=description)


@dataclass
class Inputs:
    """The arguments `[MODEL] PATH...`."""

    model: Annotated[str | None, Argument(metavar="[MODEL]", help=MODEL_HELP)] = None
    paths: Annotated[list[str] | None, Argument(metavar="PATH...", help=PATHS_HELP)] = None

    def split_arguments(self) -> tuple[str | None, list[str]]:
        """Return MODEL and the paths. A directory or a name with an image suffix is no MODEL."""
        if self.model is not None and not os.path.exists(self.model):
            raise HolisticError(f"{self.model}: {MISSING_MESSAGE}")
        if self.model and (os.path.isdir(self.model) or has_image_suffix(self.model)):
            return None, [self.model, *(self.paths or [])]
        return self.model, self.paths or []


@dataclass
class RecipeOptions:
    """The options of the commands that fit a model."""

    recipe: Annotated[str | None, Option(metavar="NAME|FILE", help=_RECIPE_HELP)] = None
    settings: Settings = None
    seed: Seed = 0
    weights: Weights = None

    def resolve_recipe(self, default: str = "default", allow_programs: bool = False) -> Recipe:
        """Load the recipe. With `allow_programs`, `context=module:name` imports a program."""
        parse = parse_settings_with_program if allow_programs else parse_settings
        overrides = parse(self.settings or ())
        if self.weights is not None:
            overrides["weights"] = self.weights
        return load_recipe(default if self.recipe is None else self.recipe, **overrides)


def parse_settings(assignments: Iterable[str]) -> dict[str, Any]:
    """Parse `KEY=VALUE` strings."""
    return dict(map(parse_setting, assignments))


@dataclass
class LabelFileOptions:
    """The options that disambiguate a label file. They are keywords of `load_dataset`."""

    path_column: Annotated[
        str | None, Option(metavar="NAME", help="The CSV column of image paths.")
    ] = None
    label_column: Annotated[
        str | None, Option(metavar="NAME", help="The CSV column of labels.")
    ] = None
    label_separator: Annotated[
        str | None, Option(metavar="TEXT", help="Separator of labels in a CSV cell. Default: '|'.")
    ] = None
    images: Annotated[
        str | None, Option(metavar="DIR", help="Image directory, if not that of the CSV file.")
    ] = None


@dataclass
class LaunchOptions:
    """The options that distribute `fit` or `classify` over several processes."""

    coordinator: Annotated[
        str | None, Option(metavar="HOST:PORT", help="Address of process 0 in a distributed run.")
    ] = None
    processes: Annotated[
        int | None, Option(min=1, metavar="N", help="Number of processes. Default: from Slurm.")
    ] = None
    process_id: Annotated[
        int | None, Option(min=0, metavar="I", help="Index of this process. Default: from Slurm.")
    ] = None

    @contextmanager
    def join_processes(self) -> Iterator[bool]:
        """Join the other processes, if any, and yield whether this process writes the results."""
        if self.coordinator is None:
            if self != LaunchOptions():
                raise HolisticError("--processes and --process-id require --coordinator")
            yield True
            return
        with distributed(**vars(self)) as process_index:
            try:
                yield process_index == 0
            except BaseException:
                # JAX's exit handler would deadlock with the peers that wait for this process.
                atexit.register(os._exit, 1)
                raise


def expand_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap `command` so that Typer gets the fields of each dataclass parameter as options."""
    groups: dict[str, Any] = {}
    options: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(command).parameters.items():
        if is_dataclass(parameter.annotation):
            groups[name] = parameter.annotation
            options += inspect.signature(groups[name]).parameters.values()
        else:
            options.append(parameter)

    @wraps(command)
    def run_command(**arguments: Any) -> None:
        for name, group in groups.items():
            arguments[name] = group(*(arguments.pop(option.name) for option in fields(group)))
        command(**arguments)

    keywords = [option.replace(kind=option.KEYWORD_ONLY) for option in options]
    run_command.__signature__ = inspect.Signature(keywords)  # type: ignore[attr-defined]
    return run_command
