"""Fig. 8c on N15: the NumPyro program fitted by SVI, beside the jitted EM of `ClassLDA`.

Both learn topics and the classes' priors from the same word counts. One rule then classifies
with either's parameters, SVI's being its posterior means: the class of the best ELBO.
"""

from collections.abc import Iterator

import jax
import numpy as np
from numpyro.infer.autoguide import AutoNormal

from benchmarks.splits import load_split
from benchmarks.table import Row, format_score
from holistic_jax import cached_features
from holistic_jax.baselines import ClassLDA, VisualWords
from holistic_jax.inference.lda import class_posteriors
from holistic_jax.models import class_lda
from holistic_jax.models.sampling import Sampler, bind

SAMPLER = Sampler("svi", guide=AutoNormal, particles=1, draws=20)


def fit_by_svi(counts: np.ndarray, y: np.ndarray, n_topics: int) -> tuple[np.ndarray, np.ndarray]:
    model = bind(class_lda, counts, y, n_classes=int(y.max()) + 1, n_topics=n_topics)
    sites = SAMPLER.run(model, jax.random.key(0)).sites
    return sites["alpha"].mean((0, 1)), sites["topics"].mean((0, 1))


def compute_accuracy(
    alpha: np.ndarray, topics: np.ndarray, counts: np.ndarray, y: np.ndarray
) -> float:
    _, elbo = class_posteriors(alpha, topics[None], counts)
    return 100 * float(np.mean(np.argmax(elbo, 1) == y))


def measure_rows() -> Iterator[Row]:
    training, test = load_split("N15", 0)
    with cached_features():  # so both read one vocabulary
        em, words = ClassLDA().fit(*training), VisualWords().fit(training[0])
        training_data, test_data = (
            (words.transform(images).astype(np.float32), np.searchsorted(em.classes_, labels))
            for images, labels in (training, test)
        )
    svi = compute_accuracy(*fit_by_svi(*training_data, em.n_topics), *test_data)
    peer = compute_accuracy(em.alpha_, em.topics_, *test_data)
    yield format_score(
        f"N15, {em.n_topics} topics: accuracy by SVI against EM", svi, peer, "within 1.5", 1
    )
