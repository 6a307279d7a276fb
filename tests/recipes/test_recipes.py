"""Recipes and settings, in the forms in which people and their editors save or type them."""

import re
import tomllib
from pathlib import Path

import numpy as np
import pytest

from holistic_jax.errors import HolisticError
from holistic_jax.recipes import list_recipe_names, load_recipe, parse_setting
from holistic_jax.recipes.loading import RECIPE_DIRECTORY
from holistic_jax.recipes.recipe import KEYS

PLAIN = 'base = "hcm"\nrule = "map"\nmax_patches = 2000\npatch_sizes = [16, 24]\ncolour = true\n'
EXPECTED_SETTINGS = {"rule": "map", "max_patches": 2000, "patch_sizes": (16, 24), "colour": True}


@pytest.fixture
def read_recipe(tmp_path):
    def read_recipe(content, **settings):
        path = tmp_path / "my recipe.toml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_recipe(path, **settings)

    return read_recipe


def test_the_built_in_recipes_differ():
    names = [
        "default",
        "dinov2",
        "fast",
        "hcm",
        "hcm-dct",
        "hcm-intr",
        "hcm-printed",
        "qbce",
        "qbce-dct",
        "qbce-printed",
        "siglip",
    ]
    assert list_recipe_names() == names
    assert len(set(map(load_recipe, names))) == len(names)
    assert load_recipe(" HCM ") == load_recipe("hcm")


def test_hcm_keeps_what_the_paper_states():
    published = {"patch_sizes": (16,), "step": 8, "gaussians": 512, "rule": "geometric"}
    published |= {"subsets": 800, "subset_size": 30, "dirichlets": 42, "position": False}
    assert published.items() <= load_recipe("hcm").settings.items()


def test_the_papers_recipes_take_no_value_from_the_defaults_file():
    default, printed = (
        tomllib.loads((RECIPE_DIRECTORY / f"{name}.toml").read_text("utf-8"))
        for name in ("default", "hcm-printed")
    )
    assert default.keys() & load_recipe("hcm").settings.keys() <= printed.keys()


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"rule": "variational"}, "smoothing must be at least"), ({"regions": 2}, "takes no regions")],
)
def test_settings_incompatible_with_printed_recipe_raise(settings, message):
    with pytest.raises(HolisticError, match=message):
        load_recipe("hcm-printed", **settings)


def test_the_manual_lists_every_setting():
    manual = (Path(__file__).parents[2] / "docs/formats.md").read_text("utf-8")
    assert set(KEYS) <= set(re.findall(r"^\| `(\w+)` ", manual, re.MULTILINE))


def test_overrides_take_precedence_over_file_and_base(read_recipe):
    recipe = read_recipe('base = "qbce"\nstep = 9\nsize = 99', size=77)
    assert (recipe.size, recipe.step, recipe.dirichlets, recipe.subsets) == (77, 9, 12, 800)
    assert read_recipe((RECIPE_DIRECTORY / "default.toml").read_bytes()) == load_recipe()


SAVED_FORMS = {
    "plain": PLAIN,
    "bom": "\ufeff" + PLAIN,
    "crlf": PLAIN.replace("\n", "\r\n"),
    "cr": PLAIN.replace("\n", "\r"),
    "no final newline": PLAIN.strip(),
    "comments and blanks": "# Café\n\n" + PLAIN.replace("\n", " # π\n \n"),
    "tabs": PLAIN.replace(" ", "\t").replace("\n", " \n\t"),
    "no spaces": PLAIN.replace(" ", ""),
    "single quotes": PLAIN.replace('"', "'"),
    "capitals": PLAIN.upper().replace("TRUE", "true"),
    "dashes": PLAIN.replace("_", "-"),
    "american": PLAIN.replace("colour", "color"),
    "everything quoted": re.sub(r'(\w+) = "?(.*?)"?\n', r'"\1" = " \2 "\n', PLAIN),
    "thousands": PLAIN.replace("2000", "2_000"),
    "exponent": PLAIN.replace("2000", "2e3"),
    "list on several lines": PLAIN.replace("[16, 24]", "[\n  16,\n  24,\n]"),
}


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_every_saved_form_gives_the_plain_recipe(read_recipe, form):
    assert read_recipe(SAVED_FORMS[form]) == load_recipe("hcm").replace_settings(
        **EXPECTED_SETTINGS
    )


INVALID_FILES = {
    "windows-1252": ("# café".encode("cp1252"), "save it as UTF-8"),
    "utf-16": (PLAIN.encode("utf-16"), "save it as UTF-8"),
    "curly quotes": ("rule = “map”", "line 1.*straight single quotes"),
    "no quotes": ("size = 64\nrule = map", "line 2.*quotes"),
    "python's true": ("colour = True", "colour = true"),
    "windows path": (r'weights = "C:\Users\me"', "paths in straight single quotes"),
    "yaml": ("size: 64", "not valid TOML"),
    "decimal comma": ("ridge = 0,5", "line 1"),
    "repeated": ("size = 64\nsize = 96\n", "line 2"),
    "repeated in another case": ("size = 64\nSize = 96", "'size' is given twice"),
    "section": ("[recipe]\nsize = 64", "unknown setting 'recipe'; the settings are features"),
    "empty": ("", "holds no setting"),
    "misspelt": ("gausians = 3", "did you mean 'gaussians'"),
    "unknown base": ('base = "mine"', "base must be one of default"),
    "base that is a list": ('base = ["hcm"]', "base must be one of"),
    "vast number": ("size = " + "9" * 5000, "not valid TOML"),
    "vast hexadecimal": ("size = 0x" + "f" * 5000, "size cannot be"),
    "deep": ("size = " + "[" * 5000, "not valid TOML"),
    "long": ("#" * 20_000, "the limit is 16 KiB"),
}


@pytest.mark.parametrize("form", INVALID_FILES)
def test_invalid_file_error_names_the_cause(read_recipe, form):
    content, cause = INVALID_FILES[form]
    with pytest.raises(HolisticError, match=cause):
        read_recipe(content)


@pytest.mark.parametrize(
    ("text", "expected_toml"),
    [
        (" Max-Patches = 2_000 ", "max_patches = 2000"),
        ("max patches=2e3", "max_patches = 2000"),
        ("ridge=.5", "ridge = 0.5"),
        ("ridge=+2", "ridge = 2.0"),
        ("rule='MAP'", "rule = 'map'"),
        ('rule="map"', "rule = 'map'"),
        ("color=False", "colour = false"),
        ("colour=no", "colour = false"),
        ("colour=0", "colour = false"),
        ("patch_sizes=16", "patch_sizes = [16]"),
        ("patch_sizes=16,24", "patch_sizes = [16, 24]"),
        ("patch_sizes=[16, 24]", "patch_sizes = [16, 24]"),
        (r"weights=C:\My Weights\a=b", r"weights = 'C:\My Weights\a=b'"),
    ],
)
def test_text_setting_equals_its_toml(text, expected_toml):
    recipe, ((key, value),) = (
        load_recipe(**dict([parse_setting(text)])),
        tomllib.loads(expected_toml).items(),
    )
    assert recipe.request.changes[key] == (tuple(value) if isinstance(value, list) else value)


def test_numpy_values_from_a_parameter_grid():
    plain = load_recipe(step=9, ridge=0.5, colour=False, patch_sizes=[16, 24])
    scalars = {"step": np.int64(9), "ridge": np.float32(0.5), "colour": np.False_}
    for sizes in (np.array([16, 24]), [np.int32(16), 24], range(16, 25, 8)):
        assert load_recipe(**scalars, patch_sizes=sizes) == plain


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("gaussians", "KEY=VALUE"),
        ("=3", "KEY=VALUE"),
        ("gaussians=", "gaussians cannot be ''"),
        ("gaussians=0", "cannot be 0: .* >= 1"),
        ("gaussians=2.5", "cannot be 2.5"),
        ("gaussians=yes", "gaussians cannot be"),
        ("max_patches=2,000", "cannot be '2,000'"),
        ("ridge=nan", "cannot be nan"),
        ("ridge=inf", "cannot be inf"),
        ("rule=mean", "choose .*geometric"),
        ("patch_sizes=18", "multiple of 4"),
        ("patch_sizes=", "patch_sizes cannot be"),
        ("step=2", "over 50,000 patches"),
    ],
)
def test_invalid_setting_error_names_the_value(text, cause):
    with pytest.raises(HolisticError, match=cause):
        load_recipe(**dict([parse_setting(text)]))


@pytest.mark.parametrize("source", ["best", "absent.toml", "", ".", "\0", None])
def test_unknown_recipe_source_raises(source):
    with pytest.raises(HolisticError, match="TOML file"):
        load_recipe(source)


def test_weights_directory_is_stored_as_an_absolute_path(read_recipe, tmp_path, monkeypatch):
    (directory := tmp_path / "Weights").mkdir()
    assert read_recipe("weights = 'Weights'").request.changes["weights"] == str(directory)
    monkeypatch.chdir(tmp_path)
    assert load_recipe(weights="Weights").request.changes["weights"] == str(directory)
