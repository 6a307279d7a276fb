"""The `demo` command."""

from typing import Annotated, Any

from typer import Argument

from holistic_jax.cli import options
from holistic_jax.cli.evaluate import write_report
from holistic_jax.cli.output import get_suffix, is_html_path
from holistic_jax.errors import HolisticError
lazy from holistic_jax.data.dataset import has_split, load_dataset
lazy from holistic_jax.data.synthetic import synthetic_scenes
lazy from holistic_jax.evaluation import evaluate
lazy from holistic_jax.evaluation.labelled_images import LabelledImages, build_usable_splits
lazy from holistic_jax.html import check_page_output
lazy from holistic_jax.pipeline.fitting import fit_pipeline

# Each patch of hcm-dct covers a single texture, so only context can separate the synthetic classes.
SYNTHETIC_RECIPE = "hcm-dct"
SYNTHETIC_SETTINGS = "gaussians=32", "max_patches=8000", "subsets=100", "dirichlets=6"
SYNTHETIC_CLASS_SIZE = 120  # half for training
SYNTHETIC_NOTE = (
    "These scenes are synthetic. Their classes share textures, so that context matters: "
    "the metrics illustrate the method, and do not predict its accuracy on real images."
)


def run_demo(
    *,
    data: Annotated[str | None, Argument(metavar="[DATA]", help=options.DATA_HELP)] = None,
    output: Annotated[
        str, options.build_output_option("FILE", "The report to write.")
    ] = "holistic-report.html",
    fitting: options.RecipeOptions,
    label_file: options.LabelFileOptions,
    as_json: options.AsJson = False,
) -> None:
    """Split, fit, evaluate and search, and write an HTML report.

    Without DATA, generates synthetic scenes and fits a small version of the recipe hcm-dct, which
    requires no network access. With DATA, uses the default recipe.

    Example: holistic demo photos/
    """
    if data is None and fitting.recipe is None:
        fitting.recipe = SYNTHETIC_RECIPE
        fitting.settings = [*SYNTHETIC_SETTINGS, *(fitting.settings or ())]
    recipe = fitting.resolve_recipe(allow_programs=True)
    if data is None and label_file != options.LabelFileOptions():
        option = next(name for name, value in vars(label_file).items() if value is not None)
        raise HolisticError(f"--{option.replace('_', '-')} requires a CSV file as DATA")
    check_page_output(output, "report", filter(None, [data]))
    if (suffix := get_suffix(output)) and not is_html_path(output):
        raise HolisticError(f"{output}: the report is HTML, not a {suffix} file; use .html")
    ((images, labels), test), split_note = load_split(data, label_file, fitting.seed)
    evaluation = evaluate(fit_pipeline(recipe, images, labels, fitting.seed)[0], *test)
    title = f"Demo on {'synthetic scenes' if data is None else data}"
    overrides = f" with {', '.join(fitting.settings)}" if fitting.settings else ""
    recipe_note = f"Recipe: {fitting.recipe or 'default'}{overrides}. Seed: {fitting.seed}."
    write_report(evaluation, output, title, [split_note, recipe_note], as_json)


def load_split(
    data: str | None, label_file: options.LabelFileOptions, seed: int
) -> tuple[list[Any], str]:
    """Return (images, labels) for training and for testing, and a description of the split."""
    if data is None:
        dataset = LabelledImages.from_inputs(*synthetic_scenes(SYNTHETIC_CLASS_SIZE, seed))
        split = dataset.split_indices(SYNTHETIC_CLASS_SIZE // 2, seed)
        return list(map(dataset.select_images, split)), SYNTHETIC_NOTE
    if has_split(data, **vars(label_file)):
        parts = [load_dataset(data, part, **vars(label_file)) for part in ("train", "test")]
        return parts, "The images were split by the file's split column."
    dataset = LabelledImages.from_inputs(*load_dataset(data, **vars(label_file)))
    dataset, _, (split,) = build_usable_splits(dataset, None, [seed])
    return list(map(dataset.select_images, split)), "The images were split at random."
