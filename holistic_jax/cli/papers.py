"""The commands that run experiments: `compare` and `reproduce`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, echo

from holistic_jax.cli import options
from holistic_jax.cli.messages import print_message
from holistic_jax.cli.output import OutputOptions, check_figure_output, check_suffix, write_figure
from holistic_jax.errors import HolisticError
lazy from holistic_jax.data.dataset import load_dataset
lazy from holistic_jax.data.layouts import find_label_files
lazy from holistic_jax.evaluation.compare import DEFAULT_METHODS, MethodResult, compare
lazy from holistic_jax.evaluation.compare.specification import parse_method_specification
lazy from holistic_jax.evaluation.papers import format_settings_notice, reproduce

_METHOD_HELP = "A recipe, TOML file, baseline or module:name, with any settings. Repeatable."


def run_compare(
    *,
    data: options.Data,
    method: Annotated[
        list[str] | None, Option(metavar="'NAME [KEY=VALUE]...'", help=_METHOD_HELP)
    ] = None,
    train_per_class: Annotated[
        int | None,
        Option(metavar="N", help="Training images per class. Default: 100, or 2/3 if fewer."),
    ] = None,
    splits: Annotated[int, Option(metavar="N", help="Number of random train/test splits.")] = 3,
    seed: options.Seed = 0,
    label_file: options.LabelFileOptions,
    plot: Annotated[
        Path | None, Option(metavar="FILE", readable=False, help="Also plot the accuracies.")
    ] = None,
    destination: OutputOptions,
) -> None:
    """Fit and test recipes and baselines on the same splits.

    Each row has a method's accuracy, and its difference from the best method with a 95% confidence
    interval.

    Example: holistic compare photos/ --method default --method "PLSA n_topics=60" --plot both.png
    """
    inputs = [data, *(parse_method_specification(text)[0] for text in method or ())]
    destination.check_path([*inputs, *find_label_files(data)])
    if plot is not None:
        check_figure_output(plot, "compare", inputs)
    images, labels = load_dataset(data, **vars(label_file))
    result = compare(
        images,
        labels,
        method or DEFAULT_METHODS,
        train_per_class=train_per_class,
        splits=splits,
        seed=seed,
    )
    if not result.accuracies:
        raise HolisticError("every method failed")
    destination.write_rows(MethodResult._fields, result.rows)
    if plot is not None:
        write_figure(result.plot(), plot, "compare")


def run_reproduce(
    tables: Annotated[
        list[str] | None, Argument(help="Such as hcm, table2 or qbce. Default: all that have data.")
    ] = None,
    scene15: Annotated[
        Path | None, Option(metavar="DIR", help="The 15 scene categories, one directory each.")
    ] = None,
    corel5k: Annotated[
        Path | None, Option(metavar="CSV", help="Corel5k, with columns path, split, cd and labels.")
    ] = None,
    output: Annotated[
        Path, options.build_output_option("DIR", "Output directory. Cached results are reused.")
    ] = Path("reproduced"),
    splits: Annotated[int, Option(help="Number of random splits. The HCM paper uses 6.")] = 1,
    train_per_class: Annotated[int, Option(help="Training images per scene class.")] = 100,
    settings: options.Settings = None,
    as_json: options.AsJson = False,
) -> None:
    """Reproduce the papers' tables and figures.

    Each table includes the published values. HCM is 'Holistic Context Models for Visual
    Recognition', and QBCE is 'Query by Contextual Example'. --set applies to every recipe.
    """
    check_suffix(output, "a directory")
    overrides = options.parse_settings(settings or ())
    sections = reproduce(
        output,
        tables or (),
        scene15=scene15,
        corel5k=corel5k,
        splits=splits,
        train_per_class=train_per_class,
        settings=overrides,
    )
    if as_json:
        rows = [
            {"table": name, **dict(zip(section.columns, row, strict=True))}
            for name, section in sections.items()
            for row in section.rows
        ]
        echo(json.dumps(rows, indent=2))
    else:
        echo("\n\n".join(section.to_markdown() for section in sections.values()))
    print_message(format_settings_notice(overrides, train_per_class))
    print_message(f"wrote results.md and its figures in {output}")
