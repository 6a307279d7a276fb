import re
import shutil
import sys
from itertools import chain

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file
from scipy.special import softmax

from holistic_jax import ContextModel, cached_features
from holistic_jax.errors import HolisticError
from holistic_jax.features.resizing import resize_batch
from holistic_jax.features.siglip import Siglip
from holistic_jax.features.stream import load_image
from holistic_jax.recipes import load_recipe

# The unit `pooler_output` of each tower in transformers 5.27.1 on torch 2.13.0.
CHANNELS = [0, 100, 200, 300, 400, 767]
TEXTS = ["A photo of a beach.", "Wohnzimmer mit Kamin", "森林"]
EXPECTED_IMAGE = [-0.0066, -0.011, -0.0155, -0.0068, 0.0182, 0.0554]
# With `interpolate_pos_encoding`.
EXPECTED_AT_192 = [-0.0052, -0.0097, -0.0122, -0.0119, 0.0128, 0.0498]
EXPECTED_TEXTS = [
    [0.0211, 0.2638, 0.0222, -0.0045, -0.0294, 0.0237],
    [0.0181, 0.2986, 0.0062, -0.0054, -0.0037, -0.0378],
    [0.0053, 0.2679, 0.0421, -0.0138, -0.0017, -0.0192],
]


def generate_mosaic():
    """Return squares of random colour. `RandomState` is stable across NumPy versions."""
    colours = np.random.RandomState(0).randint(0, 256, (28, 28, 3), dtype=np.uint8)
    return colours.repeat(8, 0).repeat(8, 1)


@pytest.mark.usefixtures("pretrained_siglip")
def test_pretrained_towers_match_transformers():
    descriptors, _, valid, _ = Siglip()([generate_mosaic()])
    assert (descriptors.shape, valid.all()) == ((1, 196, 768), True)
    np.testing.assert_allclose(
        np.mean(descriptors[0], 0)[np.array(CHANNELS)], EXPECTED_IMAGE, atol=1e-3
    )
    extractor = Siglip(resolution=0.86)
    assert extractor.working_size.side == 192
    descriptors = extractor([generate_mosaic()[:192, :192]]).descriptors
    np.testing.assert_allclose(
        np.mean(descriptors[0], 0)[np.array(CHANNELS)], EXPECTED_AT_192, atol=1e-3
    )
    np.testing.assert_allclose(
        Siglip().embed_text(TEXTS)[:, CHANNELS] / 112.669, EXPECTED_TEXTS, atol=1e-3
    )


@pytest.mark.usefixtures("pretrained_siglip")
def test_pretrained_weights_discover_and_name_real_scenes(real_data):
    keywords = {"Forest": "forest|wood|tree", "Kitchen": "kitchen", "Highway": "highway|road"}
    paths = [sorted((real_data / "scene15" / name).iterdir())[:8] for name in keywords]
    images = list(chain.from_iterable(paths))
    page = np.full((224, 224), 255, np.uint8)
    page[20:200:12, 20:200] = 0
    with cached_features():
        model = ContextModel("siglip").fit(unlabelled=images)
        labels, is_unfamiliar = model.predict(images), model.unfamiliar(images)
    assert 3 <= len(model.classes_) <= 5
    for pattern, class_labels in zip(keywords.values(), labels.reshape(3, -1), strict=True):
        assert sum(bool(re.search(pattern, label)) for label in class_labels) >= 6, class_labels
    assert is_unfamiliar.sum() <= 4
    assert model.unfamiliar([page, generate_mosaic()]).all()


def test_vision_tower_matches_numpy_reference(tiny_network):
    directory = tiny_network("siglip")
    tensors = {
        name.removeprefix("vision_model."): values.astype(float)
        for name, values in load_file(f"{directory}/model.safetensors").items()
    }

    def apply_dense(x, prefix):
        return (
            x @ tensors[f"{prefix}.weight"].reshape(len(tensors[f"{prefix}.bias"]), -1).T
            + tensors[f"{prefix}.bias"]
        )

    def apply_norm(x, prefix):
        x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-6)
        return x * tensors[f"{prefix}.weight"] + tensors[f"{prefix}.bias"]

    def apply_mlp(x, prefix, norm_name):
        h = apply_dense(apply_norm(x, f"{prefix}.{norm_name}"), f"{prefix}.mlp.fc1")
        return x + apply_dense(
            h / 2 * (1 + np.tanh(0.79788 * (h + 0.044715 * h**3))), f"{prefix}.mlp.fc2"
        )

    pixels, prefix = generate_mosaic()[:64, :64], "encoder.layers.0"
    patches = (pixels / 127.5 - 1).reshape(8, 8, 8, 8, 3).transpose(0, 2, 4, 1, 3).reshape(64, -1)
    x = (
        apply_dense(patches, "embeddings.patch_embedding")
        + tensors["embeddings.position_embedding.weight"]
    )
    q, k, v = (
        apply_dense(apply_norm(x, f"{prefix}.layer_norm1"), f"{prefix}.self_attn.{part}_proj")
        for part in "qkv"
    )
    x = x + apply_dense(softmax(q @ k.T / 8, 1) @ v, f"{prefix}.self_attn.out_proj")
    x = apply_norm(apply_mlp(x, prefix, "layer_norm2"), "post_layernorm")
    weights, biases = (
        np.split(tensors[f"head.attention.in_proj_{n}"], 3) for n in ("weight", "bias")
    )
    inputs = tensors["head.probe"][0], x, x
    q, k, v = (rows @ W.T + b for rows, W, b in zip(inputs, weights, biases, strict=True))
    pooled = apply_dense(softmax(q @ k.T / 8, 1) @ v, "head.attention.out_proj")
    expected = apply_mlp(pooled, "head", "layernorm")[0]

    actual = np.mean(Siglip(directory)([pixels]).descriptors[0], 0)
    np.testing.assert_allclose(actual, expected / np.linalg.norm(expected), atol=5e-3)


def test_only_text_encoding_requires_tokenizer(tiny_network, tmp_path, monkeypatch):
    shutil.copy(f"{tiny_network('siglip')}/model.safetensors", tmp_path)
    extractor = Siglip(str(tmp_path))
    with pytest.raises(HolisticError, match=r"tokenizer\.json is missing or damaged: download"):
        extractor.embed_text(["beach"])
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    assert extractor([generate_mosaic()[:64, :64]]).descriptors.shape == (1, 64, 64)
    with pytest.raises(HolisticError, match=r"pip install '\.\[siglip\]'"):
        extractor.embed_text(["beach"])


def test_missing_tokenizers_package_raises_before_images_are_read(tiny_network, monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    model = ContextModel("siglip", weights=tiny_network("siglip"))
    with pytest.raises(HolisticError, match="requires the package tokenizers"):
        model.fit(["missing-a.jpg", "missing-b.jpg"], ["a", "b"])


@pytest.mark.parametrize("shape", [(224, 150), (40, 200), (30, 45)])
def test_recipe_resizes_like_the_reference_preprocessor(tiny_network, tmp_path, shape):
    extractor = load_recipe("siglip", weights=tiny_network("siglip")).extractor
    pixels = np.random.default_rng(0).integers(0, 256, (*shape, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(path := tmp_path / "image.png")
    expected = np.asarray(Image.open(path).resize((64, 64), Image.Resampling.BILINEAR))
    for source in (path, pixels):
        np.testing.assert_array_equal(load_image(extractor, source).pixels, expected)
    batch, _ = resize_batch(pixels[None], extractor.working_size)
    np.testing.assert_allclose(np.asarray(batch[0], int), expected, atol=1)
    assert np.mean(batch[0] != expected) < 0.03  # rounding ties


def test_surrogate_escapes_are_ignored(tiny_network):
    np.testing.assert_array_equal(*Siglip(tiny_network("siglip")).embed_text(["caf\udce9", "caf"]))


def test_text_embedding_is_independent_of_batch(tiny_network):
    extractor, texts = Siglip(tiny_network("siglip")), ["a", "b c", "d", "e f", "g"]
    expected = np.concatenate([extractor.embed_text([text]) for text in texts])
    np.testing.assert_allclose(extractor.embed_text(texts), expected, atol=1e-3)


def test_text_over_token_limit_raises(tiny_network):
    with pytest.raises(HolisticError, match="too long: SigLIP's limit is 16 tokens"):
        Siglip(tiny_network("siglip")).embed_text(["beach " * 17])


def test_checkpoint_of_other_network_raises(tiny_network):
    with pytest.raises(HolisticError, match=r"is not a siglip2.*missing tensor vision_model"):
        Siglip(tiny_network("dinov2")).load_weights()
