"""Any scikit-learn classifier of patches as the appearance layer, calibrated by Platt's method.

Shapes: N patches, D dimensions, L concepts.
"""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
lazy from scipy.special import log_softmax
lazy from sklearn.calibration import CalibratedClassifierCV

from holistic_jax.appearance.layer import AppearanceFit, WhiteningConfig
from holistic_jax.data.splits import rank_in_class
from holistic_jax.errors import HolisticError
from holistic_jax.features.patches import Patches
from holistic_jax.features.whitening import Whitening, fit_whitening
from holistic_jax.inference.arrays import matmul
from holistic_jax.training.training_set import PatchSample, TrainingSet

FOLDS = 3


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ClassifierLayer:
    """A calibrated scikit-learn classifier of whitened patches."""

    whitening: Whitening
    classifier: Any = field(metadata={"static": True})  # fitted, and calibrated
    log_prior: Float[Array | np.ndarray, " L"]

    def patch_scores(self, patches: Patches) -> Float[Array, "N L"]:
        """Return log p(i | x) − log p(i), which is log p(x | i) up to a constant for each patch."""
        x = self.whitening(patches)
        shape = jax.ShapeDtypeStruct((len(x), len(self.log_prior)), np.float32)
        predict = partial(_predict_log_proba, self.classifier)
        log_posterior = jax.pure_callback(predict, shape, x, vmap_method="sequential")
        return jnp.where(patches.valid[:, None], log_posterior - self.log_prior, 0)

    def score_image(self, patches: Patches) -> Float[Array, " L"]:
        """Return the mean of the patch scores."""
        return matmul(patches.pooling_weights, self.patch_scores(patches))


def _predict_log_proba(classifier: Any, x: Float[np.ndarray, "N D"]) -> Float[np.ndarray, "N L"]:
    probabilities = classifier.predict_proba(np.asarray(x))
    return np.asarray(log_softmax(np.log(probabilities + 1e-9), -1), np.float32)


class PatchClassifierConfig(WhiteningConfig, frozen=True):
    """One classifier per fold, calibrated on that fold's held-out images."""

    appearance: Any = None  # the user's classifier

    has_patch_likelihoods = True

    @classmethod
    def matches_choice(cls, choice: object) -> bool:
        """Accept any object with a `fit` method."""
        return hasattr(choice, "fit")

    def fit(self, training: TrainingSet, sample: PatchSample, seed: int) -> AppearanceFit:
        """Fit and calibrate the classifiers, and score each training image out of fold."""
        sizes = training.representative_targets.sum(0)
        if sizes.min() < FOLDS:
            raise HolisticError(
                f"class {training.classes[sizes.argmin()]!r} has {sizes.min()} images; "
                f"calibrating a classifier of patches needs {FOLDS} (near-duplicates count as one)"
            )
        whitening = fit_whitening(sample, training.extractor.group_widths, self.retained_dimensions)
        images, concepts = np.nonzero(training.targets)
        samples = training.sample_patches(max(1, self.max_patches // len(images)), seed)
        x = whitening.transform_sample(np.concatenate([samples[index] for index in images]))
        images, labels = np.repeat([images, concepts], [len(samples[i]) for i in images], axis=1)

        # An image's patches and near-duplicates share a fold, to prevent leakage.
        rank = rank_in_class(training.representative_targets)
        folds = rank[np.searchsorted(training.representative_indices, training.groups)] % FOLDS
        masks = folds[images] == np.arange(FOLDS)[:, None]
        cv = [(np.flatnonzero(~mask), np.flatnonzero(mask)) for mask in masks]
        classifier = CalibratedClassifierCV(self.appearance, method="sigmoid", cv=cv, ensemble=True)
        classifier.fit(x, labels)
        log_prior = np.log(np.bincount(labels) / len(labels)).astype(np.float32)

        def score_image(index: int, patches: Patches) -> np.ndarray:
            rows = np.hstack([patches.descriptors, patches.positions])[patches.valid]
            x = whitening.transform_sample(rows)
            models = classifier, classifier.calibrated_classifiers_[folds[index]]
            return np.array([_predict_log_proba(model, x).mean(0) for model in models])

        scores = training.map_patches(lambda batch: batch, "Scoring", postprocess=score_image)
        in_sample, held_out = np.stack(list(scores), 1) - log_prior
        layer = ClassifierLayer(whitening, classifier, log_prior)
        return AppearanceFit(layer, in_sample - held_out, held_out)
