"""Context by a user's NumPyro program. Shapes: L concepts, C classes, M rows."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
from jaxtyping import Array, Float

from holistic_jax.context.layer import ContextConfig, ContextData, Draws, Program
from holistic_jax.errors import HolisticError
lazy from holistic_jax.models.conditioning import (
    check_program,
    compute_class_log_densities,
    hide_row_sites,
)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ProgramDensity:
    """The density of the program's site `smn`, averaged over the posterior's draws."""

    draws: Draws
    program: Callable[..., Any] = field(metadata={"static": True})
    n_classes: int = field(metadata={"static": True})

    def log_density(self, log_smns: Float[Array, "M L"]) -> Float[Array, "M C"]:
        """Return the log density of each row under each class."""
        log_densities = jax.lax.map(
            lambda draw: compute_class_log_densities(self.program, draw, log_smns, self.n_classes),
            self.draws,
        )
        return jax.nn.logsumexp(log_densities, 0, b=1 / len(log_densities))


class ProgramConfig(ContextConfig, frozen=True):
    """A user's NumPyro program, fitted by SVI or NUTS."""

    context: Any = None  # the user's function

    @classmethod
    def matches_choice(cls, choice: object) -> bool:
        """Accept any callable."""
        return callable(choice)

    def __post_init__(self) -> None:
        if self.inference == "em":
            raise HolisticError("a context program has no EM; set inference='svi' or 'nuts'")

    @property
    def method(self) -> str:
        """`inference`, with "auto" resolved to SVI."""
        return "svi" if self.inference == "auto" else self.inference

    def check_dimensions(self, n_concepts: int, n_classes: int) -> None:
        """Trace the program on synthetic rows, and raise if it is invalid."""
        check_program(self.context, n_concepts, n_classes, self.method)

    def build_program(self, data: ContextData) -> Program:
        """Return the program without its per-row deterministic sites."""
        n_concepts, n_classes = data.log_smns.shape[2], data.targets.shape[1]
        return hide_row_sites(self.context, n_concepts, n_classes)

    def build_density(self, draws: Draws, data: ContextData) -> ProgramDensity:
        """Build the program's density, averaged over `draws`."""
        return ProgramDensity(draws, self.context, data.targets.shape[1])
