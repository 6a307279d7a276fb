"""Parses method specifications: a recipe, a baseline or `module:name`, followed by settings."""

import inspect
import os
import pkgutil
import re
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from sklearn.base import clone

from holistic_jax import baselines
from holistic_jax.baselines.base import PatchBaseline
from holistic_jax.errors import HolisticError
from holistic_jax.estimators.context_model import ContextModel
from holistic_jax.evaluation.compare.methods import format_error
from holistic_jax.recipes import list_recipe_names, parse_setting
from holistic_jax.recipes.loading import parse_value
from holistic_jax.storage.inputs import FilePath

BASELINES: dict[str, Any] = {
    name: baseline
    for name in baselines.__all__
    if issubclass(baseline := getattr(baselines, name), PatchBaseline)
}
IMPORT_PATH = re.compile(r"[^\W\d][\w.]*:[^\W\d][\w.]*")
# Only a comma or space before `key=` starts a setting, so paths and lists may contain both.
SETTING_SEPARATOR = re.compile(r"[\s,]+(?=[^\W\d][\w-]*\s*=)")


def build_method(text: FilePath, seed: int = 0) -> Any:
    """Build an estimator. `seed` is the default of its `random_state`, if it has one."""
    name, assignments = parse_method_specification(text)
    raw_settings = parse_settings_with_program(assignments)
    settings = {key: parse_value(value) for key, value in raw_settings.items()}
    estimator = _create_estimator(name, settings)
    parameters = estimator.get_params()
    if "random_state" in parameters:
        settings = {"random_state": seed} | settings
    if not isinstance(estimator, ContextModel) and (unknown := settings.keys() - parameters.keys()):
        choices = ", ".join(estimator.get_params(deep=not isinstance(estimator, PatchBaseline)))
        raise HolisticError(f"{name} has no setting {min(unknown)!r}; it has {choices or 'none'}")
    estimator.set_params(**settings)
    if isinstance(estimator, PatchBaseline):
        estimator.check_settings()
    return estimator


def parse_method_specification(text: FilePath) -> tuple[str, list[str]]:
    """Split into the name and the `KEY=VALUE` strings.

    The name is the longest prefix that is a file, or else the text before the first setting.
    """
    text = os.fspath(text)
    ends = [*(match.start() for match in SETTING_SEPARATOR.finditer(text)), len(text)]
    end = max((end for end in ends if os.path.isfile(text[:end])), default=ends[0])
    return text[:end], SETTING_SEPARATOR.split(text[end:].rstrip(", "))[1:]


def parse_settings_with_program(assignments: Iterable[str]) -> dict[str, Any]:
    """Parse command-line `KEY=VALUE` strings, where `context=module:name` imports a program.

    Never pass the content of a file: a recipe or model must not execute code.
    """
    settings: dict[str, Any] = {}
    for key, value in map(parse_setting, assignments):
        key = key.strip().replace("-", "_")
        is_program = key.lower() == "context" and IMPORT_PATH.fullmatch(value)
        settings[key] = import_object(value) if is_program else value
    return settings


def import_object(text: str) -> Any:
    """Import `module:name`. As with `python -m`, the working directory is searched first."""
    module, _, name = text.partition(":")
    sys.path.insert(0, directory := os.getcwd())
    try:
        return pkgutil.resolve_name(f"{module.removesuffix('.py')}:{name}")
    except (Exception, SystemExit) as error:
        raise HolisticError(f"cannot import {text}: {format_error(error)}") from error
    finally:
        sys.path.remove(directory)
        if directory not in sys.path:  # for the module's later imports; last, to shadow no library
            sys.path.append(directory)


def is_estimator(method: object) -> bool:
    """Return whether `method` is an instance of a scikit-learn classifier."""
    required = "fit", "predict", "get_params"
    return all(hasattr(method, name) for name in required) and not isinstance(method, type)


def _create_estimator(name: str, settings: dict[str, Any]) -> Any:
    """Create the estimator for `name`. Baseline names ignore case, dashes and underscores."""
    normalised = name.strip().lower()
    for baseline_name, baseline in BASELINES.items():
        if baseline_name.lower() == normalised.replace("-", "").replace("_", ""):
            return baseline()
    if normalised in list_recipe_names() or os.path.isfile(name):
        return ContextModel(name)
    if IMPORT_PATH.fullmatch(name := name.strip()):
        return _resolve_imported_estimator(name, import_object(name), settings)
    choices = ", ".join([*list_recipe_names(), *BASELINES])
    raise HolisticError(
        f"unknown method {name!r}; choose {choices}, a TOML file or module:name, "
        "and write any settings after it, as in 'hcm gaussians=64'"
    )


def _resolve_imported_estimator(name: str, target: Any, settings: dict[str, Any]) -> Any:
    """Build an estimator from an imported instance, class, factory function or context program.

    A class or factory is called with the `settings` in its signature. Those that the estimator
    does not also accept are removed from `settings`.
    """
    try:
        if callable(target) and not is_estimator(target):
            parameters = inspect.signature(target).parameters
            if not isinstance(target, type) and _is_program(parameters, settings):
                return ContextModel(context=target)
            target = target(**{key: settings[key] for key in parameters if key in settings})
            for key in parameters.keys() - getattr(target, "get_params", dict)():
                settings.pop(key, None)
        if is_estimator(target):
            return clone(target)
    except Exception as error:
        raise HolisticError(f"{name} produced no estimator: {format_error(error)}") from error
    raise HolisticError(
        f"{name} produced a {type(target).__name__}; specify a scikit-learn classifier, its class, "
        "a function that returns one, or a context program (log_smns, y, n_classes)"
    )


def _is_program(parameters: Mapping[str, inspect.Parameter], settings: dict[str, Any]) -> bool:
    """Return whether three required parameters remain unset, or the first is named `log_smns`."""
    required = {key for key, value in parameters.items() if value.default is value.empty}
    return len(required - settings.keys()) == 3 or next(iter(parameters), "") == "log_smns"
