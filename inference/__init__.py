"""The numerical core: jitted functions from arrays to arrays, with no file access.

Every fit returns an `EmResult`, and starts from parameters that its initialiser returns:

==============  ==========================  ================  ================
Model           Initialiser                 Parameters        Fit
==============  ==========================  ================  ================
Gaussians       `initialise_gaussians`      `Gaussians`       `fit_gaussians`
Dirichlets      `initialise_dirichlets`     `Dirichlets`      `fit_dirichlets`
LDA             `initialise_topics`         `Lda`             `fit_lda`
Open set        `estimate_open_set`         `OpenSetMixture`  `fit_open_set`
==============  ==========================  ================  ================

`run_em` is the driver under all of them, and takes any E step and M step.
"""

import jax

from holistic_jax.inference.compilation import evict_compiled_code
from holistic_jax.inference.dirichlet import Dirichlets, fit_dirichlets, initialise_dirichlets
from holistic_jax.inference.em import EmResult, StopReason, run_em
from holistic_jax.inference.gaussian import Gaussians, fit_gaussians, initialise_gaussians
from holistic_jax.inference.lda import Lda, fit_lda, initialise_topics
from holistic_jax.inference.open_set import OpenSetMixture, estimate_open_set, fit_open_set
from holistic_jax.inference.semantic import VariationalPosterior, log_smn, variational_posterior

__all__ = [
    "Dirichlets",
    "EmResult",
    "Gaussians",
    "Lda",
    "OpenSetMixture",
    "StopReason",
    "VariationalPosterior",
    "estimate_open_set",
    "fit_dirichlets",
    "fit_gaussians",
    "fit_lda",
    "fit_open_set",
    "initialise_dirichlets",
    "initialise_gaussians",
    "initialise_topics",
    "log_smn",
    "run_em",
    "variational_posterior",
]

jax.monitoring.register_event_duration_secs_listener(evict_compiled_code)
