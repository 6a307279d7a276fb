"""One-vs-rest SVMs on precomputed kernels, with the kernel and cost selected by cross-validation.

`OneVsRestClassifier` is not used: it warns of a class that a fold lacks and scores it 0, above
every negative margin, and it predicts from the kernel of all training rows.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.svm import SVC

from holistic_jax.errors import HolisticError
from holistic_jax.parallel.threads import map_in_threads

MAX_IMAGES = 20_000  # their kernel matrix takes 3.2 GB

Rows = Float[np.ndarray, "_ D"]
Gram = Float[np.ndarray, "M N"]
Targets = Bool[np.ndarray, "N classes"]
type Kernel = Callable[[Rows, Rows], Gram]


@dataclass(frozen=True)
class SvmSelectionParameters:
    """Constants of an SVM's cross-validation: conventional values, which no benchmark set."""

    costs: tuple[float, ...] = (10.0, 1.0, 100.0)  # candidates for C; a tie selects the earliest
    fold_count: int = 3  # of stratified cross-validation
    max_images: int = 1500  # only this many training images are cross-validated


SVM_SELECTION = SvmSelectionParameters()


def linear_kernel(a: Rows, b: Rows) -> Gram:
    """Return the dot product of each pair of rows."""
    return np.asarray(a @ b.T)


@dataclass(frozen=True)
class IntersectionKernel:
    """I = Σ min(a, b) of histograms that sum to 1; with a `gamma`, exp(γ·(I − 1))."""

    gamma: float | None = None

    def __call__(self, a: Rows, b: Rows) -> Gram:
        """Return the kernel of each pair of rows."""
        bins = np.ascontiguousarray(b.T)

        def intersect_row(histogram: np.ndarray) -> np.ndarray:
            nonzero = np.flatnonzero(histogram)  # about a seventh of a pyramid's bins
            others = bins[nonzero]
            return np.asarray(np.minimum(others, histogram[nonzero, None], out=others).sum(0))

        overlap = np.stack(list(map_in_threads(intersect_row, a)))
        return overlap if self.gamma is None else np.exp(self.gamma * (overlap - 1))


@dataclass(frozen=True)
class RadialKernel:
    """exp(−γ‖aᵖ − bᵖ‖²) of probability vectors. The `power` 0 selects their centred logs."""

    power: float
    gamma: float

    def __call__(self, a: Rows, b: Rows) -> Gram:
        """Return the kernel of each pair of rows."""
        a, b = _apply_power(a, self.power), _apply_power(b, self.power)
        return np.asarray(rbf_kernel(a, b, self.gamma))


def build_radial_kernels(p: Rows, powers: Sequence[float]) -> list[Kernel]:
    """Return two kernels per power, with γ = 1 and 2 over the rows' mean squared distance."""
    distances = {power: max(2 * _apply_power(p, power).var(0).sum(), 1e-12) for power in powers}
    return [RadialKernel(power, scale / distances[power]) for power in powers for scale in (1, 2)]


def _apply_power(p: Rows, power: float) -> Rows:
    if power:
        return np.asarray(p.astype(float) ** power)
    log_p = np.log(np.maximum(p, 1e-30), dtype=float)
    return np.asarray(log_p - log_p.mean(1, keepdims=True))


class Svm(NamedTuple):
    """A fitted one-vs-rest SVM."""

    kernel: Kernel
    cost: float
    support: Float[np.ndarray, "S D"]
    weights: Float[np.ndarray, "S classes"]
    intercepts: Float[np.ndarray, " classes"]

    def __call__(self, x: Rows) -> Float[np.ndarray, "M classes"]:
        """Return each row's margin for each class."""
        return np.asarray(self.kernel(x, self.support) @ self.weights + self.intercepts)


def fit_svm(x: Rows, targets: Targets, kernels: Sequence[Kernel], cost: float | None) -> Svm:
    """Fit an SVM with the best of `kernels` and, if `cost` is None, the best candidate cost."""
    costs = SVM_SELECTION.costs if cost is None else (cost,)
    kernel, gram, cost = kernels[0], None, costs[0]
    if len(kernels) * len(costs) > 1:
        # A training set is sorted by pixel hash, so its first rows are a random sample.
        rows, row_targets = x[: SVM_SELECTION.max_images], targets[: SVM_SELECTION.max_images]
        candidates = list(product([(kernel, kernel(rows, rows)) for kernel in kernels], costs))
        scores = [_cross_validate(gram, row_targets, cost) for (_, gram), cost in candidates]
        (kernel, gram), cost = candidates[np.argmax(scores)]
    if gram is None or len(gram) < len(x):
        gram = kernel(x, x)
    weights, intercepts = _solve_duals(gram, targets, cost)
    if kernel is linear_kernel:  # the support vectors sum to one primal weight vector per class
        return Svm(kernel, cost, weights.T.astype(x.dtype) @ x, np.eye(len(intercepts)), intercepts)
    # Row 0 is always retained: if every image has every label, there is no support vector.
    support = np.union1d(np.nonzero(weights)[0], [0])
    # `IntersectionKernel` reads column-major order without a copy.
    return Svm(kernel, cost, np.asfortranarray(x[support]), weights[support], intercepts)


def check_training_size(count: int) -> None:
    """Raise `HolisticError` if `count` images exceed `MAX_IMAGES`."""
    if count > MAX_IMAGES:
        raise HolisticError(f"{count:,} training images; the limit for an SVM is {MAX_IMAGES:,}")


def _solve_duals(gram: Gram, targets: Targets, cost: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the dual weights (N × classes) and the intercept of each class."""
    gram = np.ascontiguousarray(gram, float)

    def fit_class(is_member: np.ndarray) -> tuple[np.ndarray, float]:
        weights = np.zeros(len(gram))
        if is_member.all() or not is_member.any():
            return weights, 1.0 if is_member.any() else -1.0
        svc = SVC(C=cost, kernel="precomputed", random_state=0).fit(gram, is_member)
        weights[svc.support_] = svc.dual_coef_[0]
        return weights, svc.intercept_[0]

    weights, intercepts = zip(*map_in_threads(fit_class, targets.T), strict=True)
    return np.stack(weights, 1), np.array(intercepts)


def _cross_validate(gram: Gram, targets: Targets, cost: float) -> int:
    """Count the rows whose held-out prediction is among their labels, over stratified folds."""
    folds = np.argsort(np.argsort(targets.argmax(1), kind="stable")) % SVM_SELECTION.fold_count
    correct_count = 0
    for fold in np.unique(folds):
        test, train = np.flatnonzero(folds == fold), np.flatnonzero(folds != fold)
        weights, intercepts = _solve_duals(gram[np.ix_(train, train)], targets[train], cost)
        predicted = (gram[np.ix_(test, train)] @ weights + intercepts).argmax(1)
        correct_count += int(targets[test, predicted].sum())
    return correct_count
