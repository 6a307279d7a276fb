"""Reads a recipe by name or from a file, and applies the user's settings to it."""

import ast
import os
import tomllib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from holistic_jax.errors import HolisticError, prefix_errors
from holistic_jax.recipes.recipe import Recipe, RecipeRequest, format_value, validate_settings

RECIPE_DIRECTORY = Path(__file__).parent
MAX_BYTES = 2**14  # tomllib's time and memory are quadratic in the length of a dotted key
_KEYWORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def list_recipe_names() -> list[str]:
    """Return the names of the built-in recipes."""
    return sorted(path.stem for path in RECIPE_DIRECTORY.glob("*.toml"))


def load_recipe(source: str | os.PathLike[str] = "default", /, **settings: Any) -> Recipe:
    """Load a built-in recipe or a TOML file, overridden by `settings`.

    From Python, `rule` may be a function and `appearance` a scikit-learn classifier.
    """
    if not isinstance(source, str | os.PathLike):
        raise HolisticError(f"a recipe is a name or a TOML file, not a {type(source).__name__}")
    name = os.fspath(source).strip().lower()
    is_built_in = name in list_recipe_names()
    base, file_settings = (name, {}) if is_built_in else _read_recipe_file(os.fspath(source))
    overrides = _normalise_settings(settings, Path())
    request = RecipeRequest(base, validate_settings(file_settings), validate_settings(overrides))
    return replace(Recipe.from_settings(_load_built_in(base) | request.changes), request=request)


def parse_setting(text: str) -> tuple[str, str]:
    """Split `KEY=VALUE` into its key and its unquoted value."""
    key, equals, value = text.partition("=")
    if not equals or not key.strip():
        raise HolisticError(f"a setting is written KEY=VALUE, as in gaussians=64, not {text!r}")
    return key, value.strip().strip("\"'")


def _load_built_in(name: str) -> dict[str, Any]:
    base, settings = _read_recipe_file(str(RECIPE_DIRECTORY / f"{name}.toml"))
    return settings if name == base else _load_built_in(base) | settings


def _read_recipe_file(source: str) -> tuple[str, dict[str, Any]]:
    """Return a file's `base` recipe name and its own settings."""
    path, choices = Path(source), ", ".join(list_recipe_names())
    if not os.path.isfile(path):
        raise HolisticError(f"unknown recipe {source!r}; choose {choices} or a TOML file")
    with prefix_errors(source):
        settings = _normalise_settings(_parse_toml(path), path.parent)
    if not settings:
        raise HolisticError(f"{source} holds no setting; the built-in recipe is named default")
    base = settings.pop("base", "default")
    if base not in list_recipe_names():
        raise HolisticError(f"{source}: base must be one of {choices}, not {format_value(base)}")
    return base, settings


def _parse_toml(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size <= MAX_BYTES:
            return tomllib.loads(path.read_text("utf-8-sig"))
    except UnicodeDecodeError:
        raise HolisticError("not UTF-8 text; save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise HolisticError(
            f"not valid TOML: {error}; write one setting a line, as in colour = true or "
            "features = 'dct', with text and paths in straight single quotes"
        ) from None
    except OSError as error:
        raise HolisticError(f"cannot be read ({error.strerror})") from None
    raise HolisticError(f"too large for a recipe; the limit is {MAX_BYTES >> 10} KiB")


def normalise_setting_name(name: str) -> str:
    """Return a key in lower case, with underscores and British spelling."""
    return name.strip().lower().replace("-", "_").replace(" ", "_").replace("color", "colour")


def _normalise_settings(settings: Mapping[str, Any], directory: Path) -> dict[str, Any]:
    """Normalise keys and parse values. Relative paths are resolved against `directory`."""
    normalised = {}
    for name, value in settings.items():
        key = normalise_setting_name(name)
        if key in normalised:
            raise HolisticError(f"the setting {key!r} is given twice")
        if key == "weights" and isinstance(value, str | os.PathLike):
            # An absolute path lets the model load from any working directory.
            path = directory / value
            normalised[key] = os.path.abspath(path) if os.path.exists(path) else os.fspath(value)
        elif key == "vocabulary":
            is_path = isinstance(value, str | os.PathLike) and value != ""
            normalised[key] = os.path.abspath(directory / value) if is_path else value
            if isinstance(value, np.ndarray):
                normalised[key] = value.tolist()
        elif key == "patch_sizes":
            if isinstance(value, str):
                value = value.strip("[]() ").replace(",", " ").split()
            is_sequence = isinstance(value, list | tuple | range | np.ndarray)
            normalised[key] = [_parse_scalar(size) for size in (value if is_sequence else [value])]
        else:
            normalised[key] = _parse_scalar(value)
    return normalised


def _parse_scalar(value: Any) -> Any:
    """Parse a number or a Boolean. Other text is a name, and is returned in lower case."""
    parsed = parse_value(value)
    is_name = isinstance(value, str) and not isinstance(parsed, int | float)
    return value.strip().lower() if is_name else parsed


def parse_value(value: Any) -> Any:
    """Convert a NumPy value, or text such as `.5`, `16,24`, `Yes` or `None`, to a Python value."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if not isinstance(value, str):
        return value
    for parse in (int, float, ast.literal_eval):
        with suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
            return parse(value.strip())
    return (_KEYWORDS | {"none": None}).get(value.strip().lower(), value)
