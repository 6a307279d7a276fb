"""The `fit` command."""

from typing import Annotated

from typer import Argument, Option
lazy import numpy as np

from holistic_jax.cli import options
from holistic_jax.cli.messages import print_message
from holistic_jax.cli.output import check_suffix, write_rows
from holistic_jax.errors import HolisticError
lazy from holistic_jax.data.class_names import normalise_class_name, read_names
lazy from holistic_jax.data.dataset import load_sources
lazy from holistic_jax.data.sources import find_unlabelled_images
lazy from holistic_jax.pipeline.fitting import fit_pipeline
lazy from holistic_jax.pipeline.pipeline import Pipeline
lazy from holistic_jax.pipeline.serialisation import load_model, save_model
lazy from holistic_jax.pipeline.training_metadata import TrainingMetadata
lazy from holistic_jax.storage.model_file import check_model_output

LOW_ACCURACY_THRESHOLD = 0.8  # below this held-out accuracy, `fit` suggests improvements
SMALL_CLASS_THRESHOLD = 20  # below this median class size, it suggests more labels


def run_fit(
    *,
    data: Annotated[list[str] | None, Argument(metavar="[DATA]...", help=options.DATA_HELP)] = None,
    output: Annotated[str, options.build_output_option("MODEL", "The model file to write.")],
    name: Annotated[
        list[str] | None, Option("--name", metavar="NAME", help="A zero-shot class. Repeatable.")
    ] = None,
    names_file: Annotated[
        str | None,
        Option("--names", metavar="FILE", help="Zero-shot classes: text, CSV, JSON, YAML or TOML."),
    ] = None,
    unlabelled: Annotated[
        list[str] | None,
        Option("--unlabelled", "--unlabeled", metavar="PATH", help="Unlabelled data. Repeatable."),
    ] = None,
    classes: Annotated[
        int | None, Option(min=2, metavar="N", help="How many classes to discover. Default: found.")
    ] = None,
    vocabulary: Annotated[
        str | None, Option(metavar="FILE", help="Concepts that name and describe the classes.")
    ] = None,
    checked: Annotated[
        bool, Option("--checked", help="Treat the assignments of 'sort' as verified labels.")
    ] = False,
    appearance: Annotated[
        str | None, Option(metavar="MODEL", help="Reuse the appearance layer of this model.")
    ] = None,
    fitting: options.RecipeOptions,
    label_file: options.LabelFileOptions,
    launch: options.LaunchOptions,
    as_json: options.AsJson = False,
) -> None:
    """Fit a model on images, labels and class names.

    Uses the 'train' rows of a CSV file that has a split column. In an output directory of
    'holistic sort', images that you moved are labelled, and the others are unlabelled. With
    zero-shot classes or no DATA, the default recipe is siglip, which discovers the classes of
    unlabelled images that nobody named. Prints the leave-one-out accuracy on the labelled images
    and its 95% confidence interval; with only --unlabelled, each class's size and concepts.

    Example: holistic fit --unlabelled inbox/ -o inbox.holistic

    Example: holistic fit photos/ -o scenes.holistic --recipe fast

    Example: holistic fit --name beach --name forest --unlabelled inbox/ -o scenes.holistic
    """
    data, names = data or [], list(map(normalise_class_name, name or ()))
    if names_file is not None:
        names += read_names(names_file)
    if not (data or names or unlabelled):
        raise HolisticError("no training data: pass DATA, --name, --names or --unlabelled")
    settings = {"n_classes": classes, "vocabulary": vocabulary}
    given = [f"{key}={value}" for key, value in settings.items() if value is not None]
    fitting.settings = [*(fitting.settings or ()), *given]
    recipe = fitting.resolve_recipe("siglip" if names or given or not data else "default")
    with launch.join_processes() as is_writer:
        if is_writer:
            check_model_output(output, *filter(None, [*data, appearance, names_file, vocabulary]))
            check_suffix(output, "a safetensors model", [".holistic", ".safetensors"])
        base = None if appearance is None else load_model(appearance, fitting.weights)
        sources = load_sources(data, names=names, checked=checked, **vars(label_file))
        images, labels, unlabelled_images = sources
        unlabelled_images += find_unlabelled_images(unlabelled or ())
        seed = fitting.seed
        pipeline, _ = fit_pipeline(recipe, images, labels, seed, base, names, unlabelled_images)
    if not is_writer:
        return
    save_model(pipeline, output)
    profiles = pipeline.training_metadata.profiles
    sizes, concepts = profiles.discovered_sizes, profiles.get_class_concepts(pipeline.classes)
    if not (images or names):
        rows = [(label, size, "|".join(concepts[label])) for label, size in sizes.items()]
        write_rows(("label", "images", "concepts"), rows, as_json)
        return
    row: dict[str, object] = {"model": output, "classes": len(pipeline.classes)}
    row |= summarise_training(pipeline.training_metadata)
    write_rows(list(row), [list(row.values())], as_json)
    for label, size in sizes.items():
        print_message(f"{size:,} images look like '{label}', which is none of the classes")
    if suggestions := suggest_improvements(pipeline):
        print_message(suggestions)


def summarise_training(metadata: TrainingMetadata) -> dict[str, object]:
    """Return the image counts and the held-out accuracy that `fit` and `info` print."""
    held_out = metadata.held_out_predictions
    low, high = held_out.accuracy_interval if held_out else (None, None)
    return {
        "trained_on": len(metadata.pixel_hashes),
        "unlabelled": metadata.n_unlabelled,
        "held_out_photos": len(held_out.targets) if held_out else 0,
        "held_out_accuracy": held_out.accuracy if held_out else None,
        "held_out_accuracy_low": low,
        "held_out_accuracy_high": high,
    }


def suggest_improvements(pipeline: Pipeline) -> str:
    """Return suggestions if the held-out accuracy is low, and otherwise an empty string."""
    held_out = pipeline.training_metadata.held_out_predictions
    if not (held_out and held_out.accuracy < LOW_ACCURACY_THRESHOLD):  # NaN compares false
        return ""
    suggestions = []
    if pipeline.recipe.weights is None:
        suggestions.append("try --recipe dinov2, which is pretrained")
    elif not pipeline.extractor.has_text_encoder:
        suggestions.append("try --recipe siglip, which also encodes the class names")
    if np.median(held_out.targets.sum(0)) < SMALL_CLASS_THRESHOLD:
        suggestions.append("label more images")
    suggestions.append("find label errors with 'holistic audit'")
    worst_class = pipeline.classes[np.nanargmin(held_out.class_accuracies)]
    summary = f"held-out accuracy is only {held_out.accuracy:.0%}, and lowest for '{worst_class}'"
    return f"{summary}; {', or '.join(suggestions)}"
