"""Logistic normal densities over SMNs: a Gaussian of the log ratios, with a mean for each class.

Shapes: N rows, L concepts, C classes. Rows are log probabilities, and finite.
"""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from holistic_jax.inference.arrays import matmul
from holistic_jax.inference.compilation import compile_function
from holistic_jax.inference.em import EmResult, run_em

MIN_VARIANCE_RATIO = 1e-5  # the eigenvalue floor, relative to the variance of the data


def build_log_ratio_basis(n_concepts: int) -> Float[np.ndarray, "L L-1"]:
    """Build the Helmert basis of isometric log ratios.

    Parameters
    ----------
    n_concepts : int
        Number of concepts, L.

    Returns
    -------
    basis : ndarray of shape (L, L-1)
        Orthonormal columns that each sum to 0, so `log_p @ basis` ignores an additive constant.
    """
    concept, size = np.ogrid[:n_concepts, 1:n_concepts]
    contrasts = (concept < size) - size * (concept == size)
    return np.asarray(contrasts / np.sqrt(size * (size + 1)), np.float32)


class LogisticNormals(NamedTuple):
    """A logistic normal for each class, with a shared covariance.

    Attributes
    ----------
    means : array of shape (C, L)
        Each class's mean log probabilities, up to a constant.
    whitening : array of shape (L, L-1)
        (log p − means[c]) @ whitening is standard normal in class c.
    log_normaliser : scalar array
        The constant term of the log density.
    """

    means: Float[Array, "C L"]
    whitening: Float[Array, "L L-1"]
    log_normaliser: Float[Array, ""]

    @classmethod
    def from_cholesky(
        cls, means: Float[Array, "C L"], factor: Float[Array, "L-1 L-1"]
    ) -> LogisticNormals:
        """Build the densities from the Cholesky factor of the covariance.

        Parameters
        ----------
        means : array of shape (C, L)
            Each class's mean log probabilities.
        factor : array of shape (L-1, L-1)
            The lower Cholesky factor, in the basis of `build_log_ratio_basis`.

        Returns
        -------
        densities : LogisticNormals
        """
        n_concepts = means.shape[1]
        basis = build_log_ratio_basis(n_concepts)
        whitening = jax.scipy.linalg.solve_triangular(factor, basis.T, lower=True)
        constant = (math.log(n_concepts) + (n_concepts - 1) * math.log(math.tau)) / 2
        return cls(means, whitening.T, -jnp.log(jnp.diag(factor)).sum() - constant)

    def log_density(self, log_p: Float[Array, "N L"]) -> Float[Array, "N C"]:
        """Compute the log density on the simplex, including the Jacobian of the log ratios.

        Parameters
        ----------
        log_p : array of shape (N, L)
            Finite log probabilities. Each row's exponentials sum to 1.

        Returns
        -------
        log_density : array of shape (N, C)
        """
        centre = self.means.mean(0)
        x, means = (matmul(rows - centre, self.whitening) for rows in (log_p, self.means))
        log_kernel = matmul(x, means.T) - (jnp.sum(x**2, 1)[:, None] + jnp.sum(means**2, 1)) / 2
        return log_kernel + self.log_normaliser - log_p.sum(1, keepdims=True)


class _Hierarchy(NamedTuple):
    """In log ratios: class mean ~ N(tied mean, between_variance · I); row ~ N(mean, covariance)."""

    tied_means: Float[Array, "C L-1"]
    between_variance: Float[Array, ""]
    covariance: Float[Array, "L-1 L-1"]


@partial(compile_function, optimization_level=0)
def fit_logistic_normals(
    counts: Float[Array, " C"],
    sample_means: Float[Array, "C L-1"],
    scatter: Float[Array, "L-1 L-1"],
    concept_directions: Float[Array, "C L-1"],
) -> EmResult[LogisticNormals]:
    """Fit logistic normals by EM, with the class means as latent variables.

    The prior mean of a class is the tied model: one vector for all classes, plus a multiple of the
    class's concept direction. With few images the fitted between-class variance is small, and the
    means shrink towards the tied model. Inputs are in the basis of `build_log_ratio_basis`.

    Parameters
    ----------
    counts : array of shape (C,)
        Number of images in each class.
    sample_means : array of shape (C, L-1)
        Mean of each class's rows.
    scatter : array of shape (L-1, L-1)
        The within-class scatter matrix, summed over the classes.
    concept_directions : array of shape (C, L-1)
        The direction of each class's own concept.

    Returns
    -------
    result : EmResult[LogisticNormals]
        `objective` is the mean marginal log likelihood, up to a constant.
    """
    n_classes, n_ratios = sample_means.shape
    identity, total = jnp.eye(n_ratios, dtype=sample_means.dtype), counts.sum()
    variance = jnp.trace(scatter) / (total * n_ratios) + jnp.var(sample_means, 0).mean() + 1e-6
    directions = concept_directions - concept_directions.mean(0)

    def project_tied_means(means: Array) -> Array:
        dot_product = jnp.sum(directions * means)
        return means.mean(0) + directions * dot_product / (jnp.sum(directions**2) + 1e-9)

    def e_step(model: _Hierarchy) -> tuple[tuple[Array, Array, Array], Array]:
        # The posterior of each mean is diagonal in the eigenbasis of the covariance.
        eigenvalues, eigenvectors = jnp.linalg.eigh(model.covariance)
        eigenvalues = jnp.maximum(eigenvalues, MIN_VARIANCE_RATIO * variance)
        offsets = matmul(sample_means - model.tied_means, eigenvectors)
        # The marginal variance of a sample mean, times its count.
        marginal = eigenvalues + counts[:, None] * model.between_variance
        data_weights = counts[:, None] * model.between_variance / marginal
        means = model.tied_means + matmul(data_weights * offsets, eigenvectors.T)
        deviance = jnp.sum(jnp.log(marginal) + counts[:, None] * offsets**2 / marginal)
        deviance += (total - n_classes) * jnp.log(eigenvalues).sum()
        deviance += jnp.sum(eigenvectors * matmul(scatter, eigenvectors) / eigenvalues)
        posterior_variances = (1 - data_weights) * model.between_variance
        return (means, posterior_variances, eigenvectors), -deviance / (2 * total)

    def m_step(_: _Hierarchy, posterior: tuple[Array, Array, Array]) -> _Hierarchy:
        means, posterior_variances, eigenvectors = posterior
        tied_means, errors = project_tied_means(means), sample_means - means
        squares = scatter + matmul(errors.T * counts, errors)
        squares += matmul(eigenvectors * matmul(counts, posterior_variances), eigenvectors.T)
        # Shrink towards a spherical covariance, with the weight of n_ratios pseudo-observations.
        spherical_prior = (jnp.trace(squares) / total + MIN_VARIANCE_RATIO * variance) * identity
        between_variance = jnp.mean((means - tied_means) ** 2 + posterior_variances)
        covariance = (squares + spherical_prior) / (total + n_ratios)
        return _Hierarchy(tied_means, between_variance, covariance)

    start = _Hierarchy(project_tied_means(sample_means), variance, variance * identity)
    fit = run_em(start, e_step, m_step, max_iter=40, tol=1e-4)
    (ratio_means, _, _), _ = e_step(fit.params)
    means = matmul(ratio_means, build_log_ratio_basis(n_ratios + 1).T)
    density = LogisticNormals.from_cholesky(means, jnp.linalg.cholesky(fit.params.covariance))
    return EmResult(density, fit.objective, fit.n_iter, fit.stop_reason)
