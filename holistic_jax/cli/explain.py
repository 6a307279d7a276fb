"""The `explain` command."""

import math
from pathlib import Path
from typing import Annotated

from typer import Argument

from holistic_jax.cli.messages import print_message
from holistic_jax.cli.options import AsJson, Model, Weights, build_output_option
from holistic_jax.cli.output import Row, check_figure_output, write_figure, write_rows
lazy from holistic_jax.estimators.context_model import ContextModel
lazy from holistic_jax.plots.explanation import draw_explanation

COLUMNS = "layer", "rank", "label", "probability"
TOP_LABEL_COUNT = 5


def run_explain(
    model: Model,
    image: Annotated[str, Argument(metavar="IMAGE", help="An image file.")],
    output: Annotated[Path, build_output_option("FIGURE", "A .png, .svg or .pdf file.")],
    weights: Weights = None,
    as_json: AsJson = False,
) -> None:
    """Plot the prediction for one image.

    The figure shows the concept probabilities of the appearance layer (the semantic multinomial,
    SMN), the class probabilities of the context layer (the contextual multinomial, CMN; one chart
    if they agree), and a spatial map of each concept. Prints the top five labels of each layer.
    With siglip, it also shows the image's general concepts and their support for the top class.

    Example: holistic explain scenes.holistic beach.jpg -o why.png
    """
    check_figure_output(output, "explain", [model, image])
    estimator = ContextModel.load(model, weights=weights)
    explanation = estimator.pipeline_.explain_image(image)
    write_figure(draw_explanation(estimator, image, explanation), output, "explain")
    rows: list[Row] = [
        (layer, rank, names[index], math.exp(scores[index]))
        for layer, names, scores in (
            ("context", estimator.classes_, explanation.prediction.log_probabilities),
            ("appearance", estimator.concepts_, explanation.prediction.log_smn),
        )
        for rank, index in enumerate((-scores).argsort(kind="stable")[:TOP_LABEL_COUNT], 1)
    ]
    write_rows(COLUMNS, rows, as_json)
    if explanation.prediction.unfamiliar:
        print_message(f"no class fits {image}: it is unfamiliar, so these labels are unreliable")
    print_message(f"wrote {output}")
