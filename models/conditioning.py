"""Effect handlers that weight, evaluate and validate a context program.

Shapes: N rows, L concepts, C classes.
"""

# mypy: allow-subclassing-any

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax.tree_util import Partial
from jaxtyping import Array, Float, Int
from numpyro import handlers
from numpyro.primitives import Messenger
lazy from scipy.special import log_softmax

from holistic_jax.errors import HolisticError
from holistic_jax.models.sampling import Draws, Program, Trace, bind

SMN_SITE = "smn"
TRIAL_ROW_COUNTS = 5, 7
_validation_lock = threading.RLock()  # NumPyro's validation flag is global, not thread-local


class _ScaleRows(Messenger):
    """A handler that scales only the site `smn`. `handlers.scale` would scale the priors too."""

    def __init__(self, weights: Float[Array, " N"]) -> None:
        self.weights = weights
        super().__init__()

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "sample" and msg["name"] == SMN_SITE:
            msg["scale"] = self.weights * (1 if msg["scale"] is None else msg["scale"])


@contextmanager
def disable_validation() -> Iterator[None]:
    """Disable NumPyro's validation, both when a distribution is built and in `log_prob`.

    Validation gives density 0 to a long SMN whose float32 sum is not within its tolerance of 1.

    Yields
    ------
    None
    """
    with _validation_lock, numpyro.validation_enabled(False):
        yield


def run_weighted_program(
    program: Program,
    log_smns: Float[Array, "N L"],
    y: Int[Array, " N"],
    weights: Float[Array, " N"],
    n_classes: int,
    batch: int | None = None,
) -> None:
    """Run a context program on weighted rows, or on a random minibatch of them.

    Parameters
    ----------
    program : callable
        A context program, called as `program(log_smns, y, n_classes)`.
    log_smns : array of shape (N, L)
        Smoothed log SMNs.
    y : int array of shape (N,)
        Each row's class index.
    weights : array of shape (N,)
        Multiplier of each row's log density.
    n_classes : int
        Number of classes, C.
    batch : int, default=None
        The minibatch size. None uses every row.
    """
    log_smns, y, weights = map(jnp.asarray, (log_smns, y, weights))
    if batch is not None and batch < len(y):
        with numpyro.plate("_minibatch", len(y), subsample_size=batch) as rows:
            log_smns, y, weights = log_smns[rows], y[rows], weights[rows] * (len(y) / batch)
    with _ScaleRows(weights), disable_validation():
        program(log_smns, y, n_classes)


def compute_class_log_densities(
    program: Program, values: Draws, log_smns: Float[Array, "N L"], n_classes: int
) -> Float[Array, "N C"]:
    """Compute the log density of the site `smn` for each row under each class.

    Parameters
    ----------
    program : callable
        A context program, called as `program(log_smns, y, n_classes)`.
    values : dict of arrays
        The value of each latent site, for one draw.
    log_smns : array of shape (N, L)
        Smoothed log SMNs.
    n_classes : int
        Number of classes, C.

    Returns
    -------
    log_densities : array of shape (N, C)
    """

    def score_class(label: Array) -> Any:
        model = bind(program, log_smns, jnp.full(len(log_smns), label), n_classes)
        with handlers.block(), disable_validation():
            site = model.trace(values, jax.random.key(0))[SMN_SITE]
            return site["fn"].log_prob(site["value"])

    batch_size = max(1, 2**22 // log_smns.size)
    densities: Array = jax.lax.map(score_class, jnp.arange(n_classes), batch_size=batch_size)
    return densities.T


def hide_row_sites(program: Program, n_concepts: int, n_classes: int) -> Partial:
    """Hide a program's per-row deterministic sites, so that posterior draws omit them.

    Parameters
    ----------
    program : callable
        A context program, called as `program(log_smns, y, n_classes)`.
    n_concepts : int
        Number of concepts, L.
    n_classes : int
        Number of classes, C.

    Returns
    -------
    program : jax.tree_util.Partial
        A program with the same arguments and density.
    """
    trace, larger_trace = _trace_trial_runs(program, n_concepts, n_classes)
    local_names = _find_local_sites(trace, larger_trace)
    hidden_names = [name for name in local_names if trace[name]["type"] == "deterministic"]
    return Partial(_run_with_hidden_sites, program, hidden_names)


def _run_with_hidden_sites(program: Program, names: list[str], *arguments: Any) -> None:
    handlers.block(program, hide=names)(*arguments)


def _trace_trial_runs(program: Program, n_concepts: int, n_classes: int) -> list[Trace]:
    """Trace the program once for each of `TRIAL_ROW_COUNTS`."""
    return [_trace_trial_run(program, count, n_concepts, n_classes) for count in TRIAL_ROW_COUNTS]


def _trace_trial_run(program: Program, n_rows: int, n_concepts: int, n_classes: int) -> Trace:
    """Trace the program on synthetic rows. The first rows do not depend on `n_rows`."""
    rows = log_softmax(np.random.default_rng(0).random((n_rows, n_concepts), np.float32), -1)
    y, weights = np.arange(n_rows, dtype=np.int32) % n_classes, np.ones(n_rows, np.float32)
    model = bind(run_weighted_program, program, rows, y, weights, n_classes)
    try:
        jax.eval_shape(lambda traced: len(traced.trace_eagerly()), model)
        return model.trace_eagerly()
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise HolisticError(
            f"JAX cannot trace the context program ({type(error).__name__}); use jax.numpy, not "
            "NumPy or `if`, on the rows and labels, and take sizes from shapes and n_classes"
        ) from error
    except Exception as error:
        raise HolisticError(
            f"the context program, called as program(log_smns, y, n_classes), failed: "
            f"{type(error).__name__}: {' '.join(str(error).split()):.300}"
        ) from error


def _find_local_sites(trace: Trace, other_trace: Trace) -> list[str]:
    """Return the sites of `trace` whose shape differs in a run with another number of rows."""
    shapes = {name: np.shape(site["value"]) for name, site in other_trace.items()}
    return [name for name, site in trace.items() if np.shape(site["value"]) != shapes.get(name)]


def check_program(program: Program, n_concepts: int, n_classes: int, method: str) -> None:
    """Raise `HolisticError` if a context program breaks its contract on synthetic rows.

    It must be traceable, have only global and continuous latent sites, and observe a site `smn`
    with one finite density for each row, independent of the other rows.

    Parameters
    ----------
    program : callable
        A context program, called as `program(log_smns, y, n_classes)`.
    n_concepts : int
        Number of concepts, L.
    n_classes : int
        Number of classes, C.
    method : str
        The inference method. "nuts" also rejects `param` sites.
    """
    trace, larger_trace = _trace_trial_runs(program, n_concepts, n_classes)
    if not trace.get(SMN_SITE, {}).get("is_observed"):
        raise HolisticError(
            f"the context program has no observed site '{SMN_SITE}'; "
            f"end it with numpyro.sample('{SMN_SITE}', ..., obs=...)"
        )
    if not (latent := _select_latent_sites(trace)):
        raise HolisticError("the context program has no latent site, so there is nothing to fit")
    if local := _find_local_sites(_select_latent_sites(larger_trace), latent):
        raise HolisticError(
            f"the context program's latent site '{local[0]}' is local, with a value for each row; "
            "it is undefined for new rows, so marginalise it, as dist.MixtureSameFamily does"
        )
    for name, site in latent.items():
        if site["type"] == "sample" and site["fn"].support.is_discrete:
            raise HolisticError(f"the context program's site '{name}' is discrete; marginalise it")
        if site["type"] == "param" and method == "nuts":
            raise HolisticError(f"NUTS cannot fit the param '{name}'; give it a prior, or use svi")
    with warnings.catch_warnings(action="ignore"):  # NumPyro warns of out-of-support values
        check_finite(trace)
    densities, larger_densities = (
        run[SMN_SITE]["fn"].log_prob(run[SMN_SITE]["value"]) for run in (trace, larger_trace)
    )
    if densities.shape != TRIAL_ROW_COUNTS[:1]:
        raise HolisticError(
            f"the site '{SMN_SITE}' must give one density a row, not shape {densities.shape} for "
            f"{TRIAL_ROW_COUNTS[0]} rows; use .to_event(1) for the concept axis"
        )
    if not np.allclose(densities, larger_densities[: len(densities)], 1e-4, 1e-4):
        raise HolisticError(
            f"at the site '{SMN_SITE}', a row's density depends on the other rows, which are "
            "absent at prediction time; make a batch statistic, such as their mean, a latent site"
        )


def _select_latent_sites(trace: Trace) -> Trace:
    return {
        name: site
        for name, site in trace.items()
        if site["type"] in ("sample", "param") and not site.get("is_observed")
    }


def check_finite(trace: Trace) -> None:
    """Raise `HolisticError` if the log density of any sample site is not finite.

    Parameters
    ----------
    trace : dict
        One run, from `BoundProgram.trace_eagerly`.
    """
    for name, site in trace.items():
        if site["type"] == "sample" and not np.isfinite(site["fn"].log_prob(site["value"])).all():
            raise HolisticError(
                f"the context program's loss is not finite at the site '{name}'; check that "
                "its parameters are valid, and that the observed values lie in its support; "
                "if smoothing is 0, try 1e-12"
            )
