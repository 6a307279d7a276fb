"""The interface between SMNs and classes: class-conditional densities and Bayes' rule (HCM Eq. 7).

Shapes: n images, R regions, S subsets, L concepts, C classes, M rows, K components.
"""

from collections.abc import Callable, Sequence
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Protocol, Self, runtime_checkable

import jax
import numpy as np
from jaxtyping import Array, Bool, Float
from msgspec import Meta

from holistic_jax.config import Config
from holistic_jax.errors import HolisticError
from holistic_jax.inference.em import EmResult

# In a smaller class the held-out scores are strongly dependent, which biases validation, and a
# density without a prior overfits them.
MIN_VALIDATION_CLASS_SIZE = 12

LogSmns = Float[np.ndarray, "n R S L"]


class Density(Protocol):
    """p(SMN | class) in one region: a named tuple of arrays, which a model file stores."""

    def log_density(self, log_smns: Float[Array, "M L"]) -> Float[Array, "M C"]:
        """Return the log density of each row under each class."""


@runtime_checkable
class DrawableDensity(Density, Protocol):
    """A density that can be plotted."""

    def get_prototypes(self) -> tuple[Float[np.ndarray, "C K"], Float[np.ndarray, "C K L"]]:
        """Return the weight and the typical SMN of each component of each class."""

    def marginalise(self, concepts: Sequence[int]) -> Self:
        """Return the density of these entries of an SMN, divided by their sum."""


class ContextData(NamedTuple):
    """A density's training data: the held-out SMNs of one region of the training images."""

    log_smns: Float[np.ndarray, "n S L"]
    targets: Bool[np.ndarray, "n C"]
    included: Bool[np.ndarray, " n"]  # False in the validation fold
    classes_are_concepts: bool
    seed: int
    softening: float = 1.0  # the power to which the SMNs have been raised

    @property
    def included_targets(self) -> Bool[np.ndarray, "n C"]:
        """`targets`, without labels in the validation fold."""
        return self.targets & self.included[:, None]


Fitter = Callable[[ContextData], EmResult[Any]]
Program = jax.tree_util.Partial  # a NumPyro function of (log_smns, y, n_classes)
Draws = dict[str, Any]  # of its sites, along a first axis


class ContextConfig(Config, frozen=True):
    """A family of densities. It implements `fit`, `build_program` for SVI and NUTS, or both."""

    prior: Literal["training", "equal"] = "training"  # the class prior
    inference: Literal["auto", "em", "svi", "nuts"] = "auto"
    svi_steps: Annotated[int, Meta(ge=10, le=1_000_000)] = 2000
    draws: Annotated[int, Meta(ge=8, le=100_000)] = 500

    density: ClassVar[Any] = None  # the fitted density's class, whose fields name stored arrays

    @property
    def method(self) -> str:
        """`inference`, with "auto" resolved."""
        return "em" if self.inference == "auto" else self.inference

    @property
    def is_validated(self) -> bool:
        """Whether cross-validation selects the model size and the temperature."""
        return True

    def check_dimensions(self, n_concepts: int, n_classes: int) -> None:
        """Raise, before feature extraction, if the density cannot be fitted."""

    def select_softening(self, data: ContextData) -> float:
        """Return the power to which a validated density's SMNs are raised."""
        return 1.0

    def fit(self, data: ContextData) -> EmResult[Any]:
        """Fit the density as configured, by EM."""
        raise NotImplementedError

    def list_candidates(self, data: ContextData) -> list[Fitter]:
        """List the fits among which validation selects.

        Of several, the first reproduces the appearance layer and sets the minimum accuracy.
        """
        return [self.fit]

    def resolve_config(self, density: Density) -> ContextConfig:
        """Return the configuration of a model with this fitted density."""
        return self

    def build_program(self, data: ContextData) -> Program:
        """Build the NumPyro program that SVI and NUTS fit."""
        raise HolisticError(f"this context has no program for {self.method}; set inference='em'")

    def get_initial_values(self, data: ContextData) -> Draws:
        """Return initial values for some of the program's sites."""
        return {}

    def build_density(self, draws: Draws, data: ContextData) -> Density:
        """Build the program's density, averaged over `draws`."""
        raise NotImplementedError


class ContextLayer(NamedTuple):
    """A calibrated density.

    Attributes
    ----------
    density : Density
        Stacked along a first axis of R regions.
    softening : array of shape ()
        The power to which SMNs are raised first.
    scale : array of shape ()
        The inverse temperature of the CMN.
    log_prior : array of shape (C,)
        The unnormalised log class prior.
    """

    density: Density
    softening: Float[Array | np.ndarray, ""]
    scale: Float[Array | np.ndarray, ""]
    log_prior: Float[Array | np.ndarray, " C"]

    def log_cmn(self, log_smns: Float[Array, "R S L"]) -> Float[Array, " C"]:
        """Apply Eq. 7 to the mean log density of one image's SMNs.

        Parameters
        ----------
        log_smns : array of shape (R, S, L)
            The log SMNs of each region's subsets.

        Returns
        -------
        log_cmn : array of shape (C,)
        """
        softened = jax.nn.log_softmax(self.softening * log_smns)
        scores = jax.vmap(type(self.density).log_density)(self.density, softened).mean((0, 1))
        return jax.nn.log_softmax(self.scale * (scores - scores.max()) + self.log_prior)


def cast_to_float32(*values: Any) -> list[np.ndarray]:
    """Convert each value to a float32 array, the type that a model file stores."""
    return [np.asarray(value, np.float32) for value in values]
