"""Batched execution, on an accelerator or for many images on a CPU, matches unbatched results."""

import numpy as np
import pytest
from sklearn.base import clone

from holistic_jax import collect_reports
from holistic_jax.features import patches, stream


@pytest.fixture(params=["accelerator", "many"])
def in_batches(request, monkeypatch):
    def enable_batching():
        monkeypatch.setattr(stream, "ACCELERATOR_BATCH", 5)
        monkeypatch.setattr(stream, "MIN_BATCHED_IMAGES", 0)
        for module in (patches, stream):
            monkeypatch.setattr(module, "is_cpu_backend", lambda: request.param == "many")

    return enable_batching


@pytest.fixture(scope="module")
def tiny_siglip(tiny_model, tiny_scenes, tiny_network):
    settings = {"features": "siglip", "appearance": "kernel", "weights": tiny_network("siglip")}
    return type(tiny_model)(**settings).fit(*tiny_scenes)


@pytest.mark.parametrize("name", ["tiny_model", "tiny_hcm", "tiny_siglip"])
def test_batched_predictions_match_single_image_predictions(name, request, tiny_unseen, in_batches):
    model, (a, b, c, *rest) = request.getfixturevalue(name), tiny_unseen[0][::9]
    images = [a[:40], b"no image", b[:, :30], c.mean(2).astype(np.uint8), *rest]
    with collect_reports() as reports:
        expected = model.describe(images)
        in_batches()
        batched = model.describe(images)
    assert [report.source for report in reports] == ["image 1"] * 2
    np.testing.assert_allclose(np.exp(batched.log_cmn), np.exp(expected.log_cmn), atol=0.01)
    np.testing.assert_array_equal(batched.unfamiliar, expected.unfamiliar)


def test_batched_fit_matches_single_image_fit(tiny_model, tiny_scenes, tiny_unseen, in_batches):
    expected = tiny_model.cmn(tiny_unseen[0])
    in_batches()
    actual = clone(tiny_model).fit(*tiny_scenes).cmn(tiny_unseen[0])
    np.testing.assert_allclose(actual, expected, atol=0.02)
