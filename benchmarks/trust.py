"""Novel classes, graphics, greyscale images and near-duplicates, with small classes."""

from collections.abc import Iterator

import cv2
import numpy as np

from benchmarks.graphics import draw_held_out_graphics
from benchmarks.splits import SEEDS, Subset, format_percent, load_collection
from benchmarks.table import Row
from holistic_jax import ContextModel
from holistic_jax.evaluation import evaluate
from holistic_jax.evaluation.compare import compare
from holistic_jax.images.reading import read_image

TEST_IMAGES = {"N15": 30, "Aerial": 50, "C50": 10}  # a class


def measure_rows() -> Iterator[Row]:
    yield from measure_novelty("default", "28; 5")
    for collection, per_class in (("Aerial", 40), ("C50", 20)):
        yield from measure_greyscale(collection, per_class)
    yield measure_near_duplicates("Aerial")


def draw_split(collection: str, per_class: int, seed: int) -> tuple[Subset, Subset]:
    training, remainder = load_collection(collection).split_per_class(per_class, seed)
    return training, remainder.split_per_class(TEST_IMAGES[collection], seed)[0]


def measure_novelty(recipe: str, target: str) -> Iterator[Row]:
    """A third of the classes are novel, and the others have 40 images each."""
    graphics, means = draw_held_out_graphics(), []
    for collection in TEST_IMAGES:
        rates = []
        for seed in SEEDS:
            training, test = draw_split(collection, 40, seed)
            classes = np.random.default_rng(seed).permutation(np.unique(test.labels))
            known_classes = classes[: round(len(classes) * 2 / 3)]
            model = ContextModel(recipe, random_state=seed)
            model.fit(
                *training.select_images(np.flatnonzero(np.isin(training.labels, known_classes)))
            )
            is_flagged = model.unfamiliar(test.images)
            is_known = np.isin(test.labels, known_classes)
            graphic_rate = np.mean([model.unfamiliar(images) for images in graphics.values()])
            rates.append([is_flagged[~is_known].mean(), is_flagged[is_known].mean(), graphic_rate])
        novel_rate, false_positive_rate, graphic_rate = (
            format_percent(list(column)) for column in np.transpose(rates)
        )
        yield Row(
            f"`{recipe}`, {collection}: % marked, of novel and known classes",
            novel_rate,
            false_positive_rate,
        )
        yield Row(f"`{recipe}`, {collection}: % marked, of graphics", graphic_rate, target="90")
        means.append(np.mean(rates, 0))
    novel_rate, false_positive_rate, _ = (format_percent([rate]) for rate in np.mean(means, 0))
    yield Row(
        f"`{recipe}`: the mean of novel and known classes",
        novel_rate,
        false_positive_rate,
        "",
        target,
    )


def measure_greyscale(collection: str, per_class: int) -> Iterator[Row]:
    """Against the same fit with `colour=false`."""
    cases: dict[str, list[tuple[float, float]]] = {}
    for seed in SEEDS:
        training, test = draw_split(collection, per_class, seed)
        name = np.random.default_rng(seed).choice(np.unique(test.labels))
        pairs = zip(*training, strict=True)
        mixed = [_read_greyscale(path) if label == name else path for path, label in pairs]
        greyscale_model = ContextModel(colour=False, random_state=seed).fit(*training)
        by_shape = evaluate(greyscale_model, *test).context
        for training_mode, images in (("in colour", training.images), ("one class in grey", mixed)):
            model = ContextModel(random_state=seed).fit(images, training.labels)
            for test_mode, test_images in (
                ("colour", test.images),
                ("grey", map(_read_greyscale, test.images)),
            ):
                result = evaluate(model, test_images, test.labels)
                ours, index = result.context, result.classes.index(name)
                metrics = {"accuracy": (ours.accuracy, by_shape.accuracy)}
                if test_mode == "grey":
                    metrics["confidence less accuracy"] = tuple(
                        scores.probabilities.max(1).mean() - scores.accuracy
                        for scores in (ours, by_shape)
                    )
                if images is mixed:
                    metrics["that class"] = (
                        ours.class_accuracies[index],
                        by_shape.class_accuracies[index],
                    )
                else:
                    metrics["unfamiliar"] = result.predictions.unfamiliar.mean(), np.nan
                for metric, pair in metrics.items():
                    cases.setdefault(
                        f"{training_mode}, on {test_mode} images: {metric}", []
                    ).append(pair)
    for case, metric_pairs in cases.items():
        ours_text, peer = (format_percent(list(column)) for column in np.transpose(metric_pairs))
        yield Row(f"{collection}, trained {case}", ours_text, "" if "nan" in peer else peer)


def _read_greyscale(path: str) -> np.ndarray:
    return cv2.cvtColor(read_image(path), cv2.COLOR_RGB2GRAY)


def measure_near_duplicates(collection: str) -> Row:
    """Three crops of each of 30 images a class, recompressed, against those images."""
    originals, rng = load_collection(collection).split_per_class(30, 0)[0], np.random.default_rng(0)
    crops = [_crop_image(read_image(path), rng) for path in originals.images for _ in range(3)]
    ours, peer = (
        compare(images, labels, "default", splits=len(SEEDS)).accuracies["default"]
        for images, labels in ((crops, np.repeat(originals.labels, 3)), originals)
    )
    description = f"{collection}: `compare` on near-duplicates, against the images themselves"
    return Row(description, format_percent(ours), format_percent(peer), target="within 5")


def _crop_image(pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    margin = np.round(0.03 * np.array(pixels.shape[:2])).astype(int)
    (top, left), (height, width) = rng.integers(0, margin + 1), pixels.shape[:2] - margin
    crop = pixels[top : top + height, left : left + width]
    return np.asarray(
        cv2.imdecode(cv2.imencode(".jpg", crop, [cv2.IMWRITE_JPEG_QUALITY, 80])[1], 1)
    )
