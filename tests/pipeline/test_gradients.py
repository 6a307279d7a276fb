"""`jax.grad` through `scorer()`, on float pixels."""

import jax
import numpy as np
import pytest

from holistic_jax import ContextModel
from holistic_jax.data.synthetic import synthetic_scenes
from holistic_jax.inference.semantic import subset_log_smns


@pytest.fixture(params=["tiny_model", "tiny_hcm", "dinov2", "siglip"])
def model(request, tiny_network, tiny_scenes):
    if request.param.startswith("tiny"):
        return request.getfixturevalue(request.param)
    weights = tiny_network(request.param)
    settings = {"bfloat16": False} if request.param == "dinov2" else {}
    return ContextModel(request.param, weights=weights, max_patches=1000, **settings).fit(
        *tiny_scenes
    )


def test_gradients_of_pixels(model):
    image = synthetic_scenes(1, seed=3, size=(64, 64))[0][0]
    scorer, pixels = model.scorer(), np.float32(image / 255)

    @jax.jit
    @jax.value_and_grad
    def compute_log_odds(pixels):
        return -jax.numpy.diff(scorer(pixels))[0]

    value, gradient = compute_log_odds(pixels)
    expected = model.describe([image]).log_cmn[0]
    assert value == pytest.approx(expected[0] - expected[1], rel=0.02, abs=0.02)

    step_size = 6e-3 if model.recipe == "siglip" else 3e-5  # SigLIP multiplies in half precision
    ratios, rng = [], np.random.default_rng(0)
    for _ in range(15):  # SIFT and patch folding are not smooth, so a few ratios are outliers
        step = np.float32(step_size * np.sign(gradient) * (rng.random(pixels.shape) < 0.3))
        change = (compute_log_odds(pixels + step)[0] - compute_log_odds(pixels - step)[0]) / 2
        ratios.append(change / np.sum(gradient * step))
    assert np.median(ratios) == pytest.approx(1, abs=0.03)

    saturated = np.where(np.arange(64)[:, None, None] < 40, np.float32(1), pixels)
    for flat in saturated, np.zeros_like(pixels), np.full_like(pixels, 0.5), pixels[..., [1, 1, 1]]:
        assert np.isfinite(compute_log_odds(flat)[1]).all()


def test_float_alpha_is_composited_and_out_of_range_pixels_give_nan(tiny_model, tiny_unseen):
    rgba = np.dstack([tiny_unseen[0][0], np.full((64, 64), 200, np.uint8)])
    batch = np.stack([rgba / 255, rgba, rgba / 127.5 - 1, rgba * np.nan])
    log_cmns = tiny_model.scorer()(batch)
    np.testing.assert_allclose(np.exp(log_cmns[:1]), tiny_model.cmn([rgba]), atol=0.03)
    assert np.isnan(log_cmns[1:]).all()


@pytest.mark.parametrize("rule", ["variational", "map"])
def test_gradients_of_subsets(rule):
    A, step = np.float32(np.random.default_rng(0).normal(size=(2, 2, 20, 3)))

    def sum_log_smns(A):
        return subset_log_smns(A, 18, jax.random.key(0), 5, 10, rule, 2.0)[:, 0].sum()

    value_and_grad = jax.jit(jax.vmap(jax.value_and_grad(sum_log_smns)))
    change = value_and_grad(A + 0.02 * step)[0] - value_and_grad(A - 0.02 * step)[0]
    np.testing.assert_allclose((value_and_grad(A)[1] * step).sum((1, 2)), change / 0.04, atol=0.01)
