"""The baselines: components against reference implementations, then end to end."""

import pickle

import jax
import numpy as np
import pytest
from scipy.spatial.distance import cdist
from skimage.feature import fisher_vector
from sklearn.base import clone
from sklearn.decomposition import LatentDirichletAllocation
from sklearn.exceptions import NotFittedError
from sklearn.mixture import GaussianMixture
from sklearn.model_selection import GridSearchCV
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC

from holistic_jax.baselines import (
    PLSA,
    BagOfWords,
    ClassLDA,
    FisherVector,
    SemanticSVM,
    SpatialPyramid,
    VisualWords,
    svm,
    visual_words,
)
from holistic_jax.baselines.bag_of_words import build_pyramid
from holistic_jax.baselines.fisher_vector import compute_fisher_vector
from holistic_jax.data.synthetic import synthetic_scenes
from holistic_jax.errors import HolisticError, collect_reports
from holistic_jax.features.cache import cached_features
from holistic_jax.features.patches import Patches
from holistic_jax.features.whitening import Whitening
from holistic_jax.inference.gaussian import Gaussians
from holistic_jax.plots import plot_topic_map, plot_topic_priors, plot_word_patches
from holistic_jax.recipes import load_recipe

RECIPE = """
base = "hcm"
size = 96
colour = true
gaussians = 8
max_patches = 1000
subsets = 20
dirichlets = 1
"""
BASELINES = {
    "words": BagOfWords(32),
    "pyramid": SpatialPyramid(32, cost=10),
    "plsa": PLSA(8, n_words=32, cost=10),
    "lda": ClassLDA(8, n_words=32),
    "supervised-lda": ClassLDA(variant="topic-supervised", n_words=32),
    "specific-lda": ClassLDA(2, variant="class-specific", n_words=32),
    "fisher": FisherVector(4, patch_sizes=None, cost=10),
    "semantic": SemanticSVM(cost=10),
}
TOPIC_MODELS = ["plsa", "lda", "supervised-lda", "specific-lda"]
IDENTITY_WHITENING = Whitening(np.eye(6, 4, dtype=np.float32), np.zeros(4, np.float32))


def sample_patches(rng, valid_count=150, capacity=200):
    descriptors, positions = rng.normal(size=(capacity, 4)), rng.random((capacity, 2))
    return Patches(
        np.float32(descriptors), np.float32(positions), np.arange(capacity) < valid_count
    )


@pytest.fixture(scope="module")
def scenes():
    return synthetic_scenes(8, 0, (96, 96))


@pytest.fixture(scope="module")
def test_scenes():
    return synthetic_scenes(4, 1, (96, 96))


@pytest.fixture(scope="module")
def build_baseline(tmp_path_factory):
    """Return a factory of baselines with a small recipe."""
    recipe = tmp_path_factory.mktemp("recipes") / "small.toml"
    recipe.write_text(RECIPE)
    return lambda name: clone(BASELINES[name]).set_params(recipe=recipe)


@pytest.fixture(scope="module")
def get_fitted(build_baseline, scenes):
    models = {}
    return lambda name: (
        models.get(name) or models.setdefault(name, build_baseline(name).fit(*scenes))
    )


def test_intersection_is_one_minus_half_l1_distance():
    rng = np.random.default_rng(0)
    a, b = (rng.multinomial(20, np.full(30, 1 / 30), n) / 20 for n in (5, 7))
    distance = cdist(a, b, "cityblock")
    np.testing.assert_allclose(svm.IntersectionKernel()(a, b), 1 - distance / 2)
    np.testing.assert_allclose(svm.IntersectionKernel(2)(a, b), np.exp(-distance))


def test_pyramid_kernel_weights_new_matches_per_level():
    rng = np.random.default_rng(0)
    vocabulary = np.float32(rng.normal(size=(5, 4)))
    patch_sets = sample_patches(rng, 150), sample_patches(rng, 90)

    def compute_histogram(patches, level):
        descriptors, positions = (
            patches.descriptors[patches.valid],
            patches.positions[patches.valid],
        )
        points = np.column_stack([positions, cdist(descriptors, vocabulary).argmin(1)])
        limits = (0, 1), (0, 1), (0, 5)
        return np.histogramdd(points, (2**level, 2**level, 5), limits)[0] / len(points)

    i0, i1, i2 = (
        np.minimum(*(compute_histogram(p, level) for p in patch_sets)).sum() for level in range(3)
    )
    count_words = jax.jit(
        lambda patches: visual_words.count_words(IDENTITY_WHITENING, vocabulary, 4, patches)
    )
    vectors = build_pyramid(np.stack([count_words(patches) for patches in patch_sets]), 4)
    assert vectors.shape == (2, 21 * 5)
    overlap = svm.IntersectionKernel()(vectors, vectors)
    assert overlap[0, 1] == pytest.approx(i2 + (i1 - i2) / 2 + (i0 - i1) / 4)
    np.testing.assert_allclose(overlap.diagonal(), 1, rtol=1e-6)


def test_fisher_vector_matches_scikit_image():
    rng = np.random.default_rng(0)
    reference = GaussianMixture(3, covariance_type="diag", random_state=0).fit(
        rng.normal(size=(99, 4))
    )
    mixture = Gaussians(
        *map(np.float32, (np.log(reference.weights_), reference.means_, reference.covariances_))
    )
    patches = sample_patches(rng)
    mean_gradients, variance_gradients = fisher_vector(patches.descriptors[:150], reference)[
        3:
    ].reshape(2, 3, 4)
    expected = np.hstack(
        [mean_gradients, -variance_gradients]
    ).ravel()  # its second block has the other sign
    expected = np.sign(expected) * np.sqrt(np.abs(expected) / np.abs(expected).sum())
    encode = jax.jit(compute_fisher_vector)
    np.testing.assert_allclose(encode(IDENTITY_WHITENING, mixture, patches), expected, atol=1e-4)
    assert not np.any(encode(IDENTITY_WHITENING, mixture, sample_patches(rng, 0)))


@pytest.mark.parametrize(
    ("kernel", "settings"),
    [(svm.linear_kernel, {"kernel": "linear"}), (svm.RadialKernel(1, 3.0), {"gamma": 3.0})],
)
def test_margins_match_scikit_learn(kernel, settings):
    x = np.random.default_rng(0).dirichlet(np.ones(3), 60)
    targets = x > 0.3  # some rows have several labels
    reference = OneVsRestClassifier(SVC(C=5, **settings)).fit(x[:40], targets[:40])
    model = svm.fit_svm(x[:40], targets[:40], [kernel], 5)
    np.testing.assert_allclose(model(x[40:]), reference.decision_function(x[40:]), atol=0.01)


def test_validation_prefers_the_kernel_that_generalises(monkeypatch):
    monkeypatch.setattr(svm, "SVM_SELECTION", svm.SvmSelectionParameters(max_images=45))
    x = np.random.default_rng(0).dirichlet(np.ones(3), 60)
    overfitting, smooth = svm.RadialKernel(1, 1e6), svm.RadialKernel(1, 3.0)
    model = svm.fit_svm(x, np.eye(3, dtype=bool)[x.argmax(1)], [overfitting, smooth], None)
    assert model.kernel == smooth
    assert (model(x).argmax(1) == x.argmax(1)).mean() > 0.9


@pytest.mark.parametrize("targets", [np.eye(2), np.ones((2, 2)), [[1, 1], [1, 0]]])
def test_svm_fits_singleton_and_constant_classes(targets):
    x, targets = np.eye(2), np.array(targets, bool)
    margins = svm.fit_svm(x, targets, [svm.IntersectionKernel()], None)(x)
    np.testing.assert_array_equal(margins > 0, targets)


@pytest.mark.parametrize("name", BASELINES)
def test_classifies_unseen_scenes(name, get_fitted, test_scenes):
    model = get_fitted(name)
    assert model.classes_.tolist() == sorted(set(test_scenes[1]))
    assert model.score(*test_scenes) > 2 / len(model.classes_)


def test_dimensions(get_fitted):
    classes = len(get_fitted("words").classes_)
    recipe = load_recipe("hcm")
    descriptor = recipe.dimensions + 1 + recipe.colour_dimensions + 2  # contrast and position too
    expected = [32, 21 * 32, 8, 8, classes, 2 * classes, 4 * 2 * descriptor, classes]
    assert [get_fitted(name).dimension_ for name in BASELINES] == expected


@pytest.mark.parametrize("name", BASELINES)
def test_skipped_and_flat_images_keep_their_rows(name, get_fitted, test_scenes, tmp_path):
    model = pickle.loads(pickle.dumps(get_fitted(name)))
    images = [tmp_path / "missing.jpg", np.full((96, 96, 3), 9, np.uint8), test_scenes[0][0]]
    with collect_reports() as reports:
        scores = model.class_scores(images)
    assert [report.skipped for report in reports] == [True, False]
    assert np.isnan(scores[0]).all()
    assert np.isfinite(scores[1:]).all()
    np.testing.assert_allclose(scores[2:], get_fitted(name).class_scores(images[2:]), atol=1e-3)
    with collect_reports():
        assert model.predict(images[:1]).tolist() == [None]
    assert model.class_scores([]).shape == (0, len(model.classes_))


@pytest.mark.parametrize("name", TOPIC_MODELS)
def test_topic_proportions_are_independent_of_batch(name, get_fitted, test_scenes):
    model = get_fitted(name)
    topics = model.topics_.copy()
    proportions = model.transform(test_scenes[0])
    assert proportions.shape == (len(test_scenes[0]), model.dimension_)
    np.testing.assert_allclose(proportions.sum(1), 1, rtol=1e-5)
    np.testing.assert_allclose(model.transform(test_scenes[0][5:6])[0], proportions[5], atol=1e-5)
    np.testing.assert_array_equal(model.topics_, topics)
    np.testing.assert_allclose(topics.sum(-1), 1, rtol=1e-5)


@pytest.mark.parametrize("name", ["words", "plsa", "lda"])
def test_word_unseen_in_training_has_finite_scores(name, build_baseline):
    model, counts = build_baseline(name), np.eye(32, dtype=np.float32) * 100
    model._fit_classifier(counts[:4], np.eye(2, dtype=bool).repeat(2, 0), 0)
    assert np.isfinite(model._score_vectors(counts[4:])).all()


def test_fit_depends_on_seed_but_not_on_order(build_baseline, get_fitted, scenes):
    images, labels = scenes
    refitted = build_baseline("lda").fit(images[::-1], labels[::-1])
    np.testing.assert_array_equal(refitted.topics_, get_fitted("lda").topics_)
    assert not np.allclose(
        refitted.set_params(random_state=1).fit(*scenes).topics_, get_fitted("lda").topics_
    )


@pytest.mark.parametrize("name", ["pyramid", "lda"])
def test_captioned_image_trains_each_label(name, build_baseline, scenes):
    images, labels = scenes
    is_first_class = np.array(labels) == labels[0]
    captions = [[label, "twin"] if label == labels[0] else [label] for label in labels]
    model = build_baseline(name).fit(images, captions)
    scores = dict(zip(model.classes_, model.class_scores(images).T, strict=True))
    np.testing.assert_allclose(scores["twin"], scores[labels[0]], atol=0.05)
    assert np.isin(model.predict(images)[is_first_class], ["twin", labels[0]]).mean() > 0.5


def test_grey_training_set_disables_colour(build_baseline, get_fitted, scenes):
    images, labels = scenes
    model = (
        build_baseline("words").set_params(cost=1).fit([image[..., 1] for image in images], labels)
    )
    assert get_fitted("words").features_.colour
    assert not model.features_.colour
    assert np.isfinite(model.class_scores(images[:2])).all()


def test_grid_search_shares_the_vocabulary_of_each_fold(build_baseline, scenes, monkeypatch):
    calls, fit = [], visual_words._fit_vocabulary
    monkeypatch.setattr(
        visual_words, "_fit_vocabulary", lambda *args: calls.append(1) or fit(*args)
    )
    with cached_features():
        search = GridSearchCV(build_baseline("words"), {"cost": [1, 10]}, cv=2, error_score="raise")
        search.fit(*scenes)
        build_baseline("lda").fit(*scenes)
    assert len(calls) == 3
    assert search.best_score_ > 1 / len(search.classes_)


def test_unsupervised_visual_words_match_baseline_vocabulary(
    get_fitted, scenes, test_scenes, tmp_path
):
    images = [tmp_path / "missing.jpg", *scenes[0][::-1], scenes[0][0]]
    words = clone(get_fitted("words").words_)
    with collect_reports():
        counts = words.fit_transform(iter(images))
    np.testing.assert_array_equal(words.vocabulary_, get_fitted("words").words_.vocabulary_)
    assert counts.shape == (len(images), len(words.get_feature_names_out())) == (len(images), 32)
    assert np.isnan(counts[0]).all()

    descriptors, positions, valid, _ = words.features_(scenes[0][:1])
    x = words.whitening_.transform_sample(np.hstack([descriptors[0], positions[0]])[valid[0]])
    distances = cdist(x, words.vocabulary_)
    np.testing.assert_array_equal(counts[-1], np.bincount(distances.argmin(1), minlength=32))
    ((_, patches),) = words.patch_words(scenes[0][:1])
    np.testing.assert_allclose(patches.distances, distances.min(1), atol=1e-3)

    with collect_reports(), pytest.raises(HolisticError, match="no usable image"):
        clone(words).fit(images[:1])
    with pytest.raises(NotFittedError):
        VisualWords().transform(images)


def test_visual_words_in_a_pipeline(get_fitted, scenes, test_scenes):
    topics = LatentDirichletAllocation(8, random_state=0)
    pipeline = make_pipeline(clone(get_fitted("words").words_), topics, SVC()).fit(*scenes)
    assert pickle.loads(pickle.dumps(pipeline)).score(*test_scenes) > 2 / 6


def test_word_patches_plot_starts_with_nearest_patch(get_fitted, scenes):
    vocabulary, images = get_fitted("words").words_, scenes[0][::8]
    figure = plot_word_patches(vocabulary, images)
    word = vocabulary.transform(images).sum(0).argmax()
    assert figure.axes[0].get_yticklabels()[0].get_text() == f"word {word}"
    _, index, row, column = min(
        (distance, index, *np.rint(96 * position).astype(int))
        for index, (_, patches) in enumerate(vocabulary.patch_words(images))
        for patch_word, position, distance in zip(*patches, strict=True)
        if patch_word == word
    )
    expected = images[index][row - 6 : row + 6, column - 6 : column + 6]
    np.testing.assert_allclose(figure.axes[0].images[0].get_array()[6:18, 6:18], expected, atol=1)
    with pytest.raises(HolisticError, match="a word must be"):
        plot_word_patches(vocabulary, images, [32])


@pytest.mark.parametrize("name", TOPIC_MODELS)
def test_topic_maps_average_to_topic_proportions(name, get_fitted, test_scenes):
    model, image = get_fitted(name), test_scenes[0][0]
    *panels, _ = plot_topic_map(model, image, range(model.dimension_)).axes
    maps = np.array([axes.images[1].get_array() for axes in panels])
    np.testing.assert_allclose(maps.sum(0), 1, rtol=1e-4)
    np.testing.assert_allclose(maps.mean((1, 2)), model.transform([image])[0], atol=0.1)


def test_topic_priors_plot_labels_its_columns(get_fitted):
    axes, alpha = plot_topic_priors(get_fitted("lda")).axes[0], get_fitted("lda").alpha_
    topics = [int(label.get_text()) for label in axes.get_xticklabels()]
    np.testing.assert_allclose(axes.images[0].get_array(), (alpha.T / alpha.sum(1)).T[:, topics])
    with pytest.raises(HolisticError, match="no alpha_"):
        plot_topic_priors(get_fitted("plsa"))


def test_semantic_svm_reuses_an_appearance_layer(build_baseline, tiny_model, tiny_scenes):
    (images, labels), appearance = tiny_scenes, tiny_model
    is_first = [int(label == labels[0]) for label in labels]
    model = build_baseline("semantic").fit(images, is_first, appearance=appearance)
    assert model.features_ == appearance.pipeline_.extractor
    assert model.dimension_ == len(set(labels))
    assert model.score(images, is_first) > 0.9
    with pytest.raises(HolisticError, match="fitted ContextModel"):
        model.fit(images, labels, appearance=clone(appearance))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (BagOfWords(1), "n_words must be"),
        (BagOfWords(recipe="hmc"), "unknown recipe"),
        (BagOfWords(random_state=-1), "seed"),
        (SpatialPyramid(levels=9), "levels must be"),
        (PLSA(2.5), "n_topics must be"),
        (PLSA(cost=0), "cost must be"),
        (ClassLDA(variant="css"), "choose shared, topic-supervised, class-specific"),
        (ClassLDA(max_iter=0), "max_iter must be"),
        (FisherVector(0), "n_gaussians must be"),
        (FisherVector(patch_sizes=(13,)), "patch_sizes"),
        (SemanticSVM(cost=np.nan), "cost must be"),
    ],
)
def test_invalid_parameter_raises_before_reading_images(model, message):
    with pytest.raises(HolisticError, match=message):
        model.fit(["a.jpg", "b.jpg"], ["a", "b"])
    with pytest.raises(NotFittedError):
        model.predict(["a.jpg"])


@pytest.mark.parametrize("name", ["words", "plsa", "fisher", "semantic"])
def test_svm_image_limit_raises(name, build_baseline, scenes, monkeypatch):
    monkeypatch.setattr(svm, "MAX_IMAGES", 10)
    with pytest.raises(HolisticError, match="the limit for an SVM is 10"):
        build_baseline(name).fit(*scenes)
