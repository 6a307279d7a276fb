"""The commands that curate an image collection: `sort` and `audit`."""

import sys
from typing import Annotated

from typer import Option

from holistic_jax.cli import options
from holistic_jax.cli.messages import print_message, print_page_location
from holistic_jax.cli.output import OutputOptions, check_suffix, write_rows
from holistic_jax.errors import HolisticError
lazy from holistic_jax.curation import auditing, sorting
lazy from holistic_jax.curation.sheets import write_audit_sheet
lazy from holistic_jax.data.dataset import load_with_duplicates
lazy from holistic_jax.data.layouts import find_label_files
lazy from holistic_jax.html import check_page_output
lazy from holistic_jax.pipeline.serialisation import load_model

AUDIT_COLUMNS = "path", "problem", "label", "suggested", "score", "other"


def run_sort(
    model: options.Model,
    paths: options.Paths,
    output: Annotated[str, options.build_output_option("DIR", "The output directory.")],
    precision: Annotated[
        float, Option(metavar="FRACTION", help="Target precision of the class assignments.")
    ] = 0.95,
    link: Annotated[bool, Option("--link", help="Create symbolic links, not copies.")] = False,
    weights: options.Weights = None,
    as_json: options.AsJson = False,
) -> None:
    """Copy images into directories by predicted class.

    Uncertain images go into _review. The originals are not modified. Move misclassified copies and
    those in _review to the correct directories, refit on your labelled images and the output
    directory, and sort again: your moves and deletions are preserved. If standard output is not a
    terminal, writes one row per copied image.

    Example: holistic sort scenes.holistic inbox/ -o sorted/
    """
    check_suffix(output, "a directory")
    result = sorting.sort(load_model(model, weights), paths, output, precision, link=link)
    if as_json or not sys.stdout.isatty():
        write_rows(sorting.Placement._fields, result.placed, as_json)
    print_message(str(result))
    if result.to_review and not result.filed and not result.left_alone:
        print_message("no prediction was confident enough; label more images, or lower --precision")
    print_page_location(result.sheet)


def run_audit(
    *,
    data: options.Data,
    model: Annotated[
        str | None, Option("--model", metavar="MODEL", help="Use this model instead of fitting.")
    ] = None,
    fitting: options.RecipeOptions,
    label_file: options.LabelFileOptions,
    destination: OutputOptions,
) -> None:
    """List probable label errors and near-duplicates.

    Fits a model, and compares each label with the leave-one-out prediction. Writes path, problem,
    label, suggested, score and other, worst first. '-o FILE.html' writes a contact sheet.

    Example: holistic audit photos/ --recipe dinov2 -o suspects.html
    """
    if model is not None and (fitting.recipe or fitting.settings):
        raise HolisticError("--model conflicts with --recipe and --set; a model stores its recipe")
    inputs = [data, *find_label_files(data), *filter(None, [model])]
    if html_path := destination.html_path:
        check_page_output(html_path, "audit", inputs)
    else:
        destination.check_path(inputs)
    pipeline = None if model is None else load_model(model, fitting.weights)
    recipe = pipeline.recipe if pipeline else fitting.resolve_recipe()
    images, labels = load_with_duplicates(data, **vars(label_file))
    issues = auditing.audit(images, labels, recipe, model=pipeline, random_state=fitting.seed)
    if html_path:
        write_audit_sheet(html_path, issues, images, data)
    if destination.as_json or not html_path:
        rows = [[getattr(issue, column) for column in AUDIT_COLUMNS] for issue in issues]
        if not destination.as_json:
            rows = [["" if cell is None else cell for cell in row] for row in rows]
        rows_path = None if html_path else destination.output
        write_rows(AUDIT_COLUMNS, rows, destination.as_json, rows_path)
    duplicate_count = sum(issue.problem == "copy" for issue in issues)
    print_message(
        f"{len(images):,} images; probable label errors: {len(issues) - duplicate_count:,}; "
        f"near-duplicates: {duplicate_count:,}"
    )
    if html_path:
        print_page_location(html_path)
