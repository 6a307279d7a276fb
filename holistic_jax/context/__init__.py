"""From SMNs to class probabilities."""

from holistic_jax.context.dirichlet import DirichletConfig
from holistic_jax.context.logistic_normal import LogisticNormalConfig
from holistic_jax.context.model_selection import EitherConfig
from holistic_jax.context.user_program import ProgramConfig

CONTEXT_CONFIGS = DirichletConfig, LogisticNormalConfig, EitherConfig, ProgramConfig
