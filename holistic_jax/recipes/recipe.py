"""A recipe holds one configuration for each stage, whose fields are addressed by flat keys."""

import difflib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import msgspec

from holistic_jax import appearance, context, features
from holistic_jax.appearance.layer import AppearanceConfig
from holistic_jax.appearance.pooling import SmnPooling
from holistic_jax.config import Config
from holistic_jax.context.layer import ContextConfig
from holistic_jax.errors import HolisticError, warn
from holistic_jax.features.patches import FeatureExtractor


class SearchConfig(Config, frozen=True):
    """How search by example compares images."""

    similarity: Literal["overlap", "kl"] = "overlap"
    vectors: bool = False

    @property
    def uses_embeddings(self) -> bool:
        """Whether search by example compares embeddings as well as CMNs."""
        return self.vectors and self.similarity == "overlap"


class Stage(NamedTuple):
    """The alternative configuration types of one pipeline stage."""

    configs: Sequence[type[Config]]  # the first is the default
    key: str = ""  # the setting that chooses among them

    @property
    def names(self) -> list[str]:
        """The tags by which a recipe selects a configuration."""
        return [str(tag) for config in self.configs if (tag := config.__struct_config__.tag)]

    @property
    def keys(self) -> list[str]:
        """The recipe keys that this stage reads."""
        fields = (key for config in self.configs for key in config.__struct_fields__)
        return list(dict.fromkeys(filter(None, (self.key, *fields))))

    def build_config(self, settings: Mapping[str, Any]) -> Any:
        """Instantiate the configuration that `settings` selects."""
        config = self.configs[0]
        if self.key in settings:
            choice = settings[self.key]
            matches = [candidate for candidate in self.configs if candidate.matches_choice(choice)]
            if not matches:
                names = ", ".join(self.names)
                raise HolisticError(f"{self.key} cannot be {format_value(choice)}: choose {names}")
            config = matches[0]
        return config(**{key: settings[key] for key in config.__struct_fields__ if key in settings})


STAGES = {
    "extractor": Stage(features.FEATURE_CONFIGS, "features"),
    "appearance_config": Stage(appearance.APPEARANCE_CONFIGS, "appearance"),
    "pooling": Stage([SmnPooling]),
    "context_config": Stage(context.CONTEXT_CONFIGS, "context"),
    "search": Stage([SearchConfig]),
}
KEYS = [key for stage in STAGES.values() for key in stage.keys]
# These belong to an appearance layer. The others may change when it is reused.
APPEARANCE_KEYS = STAGES["extractor"].keys + STAGES["appearance_config"].keys
_TYPES = {
    struct_field.name: struct_field.type
    for stage in STAGES.values()
    for config in stage.configs
    for struct_field in msgspec.structs.fields(config)
}


class RecipeRequest(NamedTuple):
    """The base recipe and the settings that the user specified."""

    base: str = "default"  # a built-in recipe
    file_settings: Mapping[str, Any] = {}
    overrides: Mapping[str, Any] = {}

    @property
    def changes(self) -> dict[str, Any]:
        """The file's settings, updated by the overrides."""
        return {**self.file_settings, **self.overrides}


@dataclass(frozen=True)
class Recipe:
    """The stages' configurations. Each key is an attribute too, which is None if it is unused."""

    extractor: FeatureExtractor
    appearance_config: AppearanceConfig
    pooling: SmnPooling
    context_config: ContextConfig
    search: SearchConfig
    request: RecipeRequest = field(default=RecipeRequest(), compare=False, repr=False)

    def __post_init__(self) -> None:
        if self.appearance_config.supports_zero_shot and not self.extractor.has_text_encoder:
            raise HolisticError(
                f"appearance = {format_value(self.appearance)} needs features that read text, and "
                f"{format_value(self.features)} do not; use the recipe siglip"
            )

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> Recipe:
        """Build a recipe from flat `settings`."""
        validated = validate_settings(settings)
        return cls(**{name: stage.build_config(validated) for name, stage in STAGES.items()})

    @property
    def settings(self) -> dict[str, Any]:
        """The effective value of each flat key."""
        settings: dict[str, Any] = {}
        for name, stage in STAGES.items():
            config = getattr(self, name)
            settings |= {stage.key: config.__struct_config__.tag} if stage.key else {}
            settings |= msgspec.structs.asdict(config)
        return settings

    def __getattr__(self, key: str) -> Any:
        if key not in KEYS:
            raise AttributeError(f"a recipe has no setting {key!r}")
        return self.settings.get(key)

    def replace_settings(self, **settings: Any) -> Recipe:
        """Return a copy with `settings` changed."""
        return replace(Recipe.from_settings(self.settings | settings), request=self.request)

    def reuse_appearance(self, other: Recipe) -> Recipe:
        """Take `other`'s extractor and appearance settings; raise on a conflicting override."""
        for key, value in self.request.overrides.items():
            if key in APPEARANCE_KEYS and key != "weights":  # they may have been moved
                reused = other.settings.get(key, value)
                if value not in (reused, other.request.changes.get(key, reused)):
                    configurable_keys = ", ".join(key for key in KEYS if key not in APPEARANCE_KEYS)
                    raise HolisticError(
                        f"{key} belongs to the reused appearance layer, where it is "
                        f"{format_value(reused)}; set only {configurable_keys}"
                    )
        return replace(self, extractor=other.extractor, appearance_config=other.appearance_config)

    def warn_unused_keys(self) -> None:
        """Warn about requested settings that no selected configuration reads."""
        if unused_keys := [key for key in self.request.changes if key not in self.settings]:
            keys = (stage.key for stage in STAGES.values() if stage.key)
            choices = ", ".join(f"{key} = {format_value(self.settings[key])}" for key in keys)
            warn(f"setting {', '.join(unused_keys)} has no effect with {choices}")


def validate_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Convert each value to its declared type, and check its range."""
    validated = {}
    for key, value in settings.items():
        if key not in KEYS:
            if matches := difflib.get_close_matches(key, KEYS, 1):
                raise HolisticError(f"unknown setting {key!r}; did you mean {matches[0]!r}?")
            raise HolisticError(f"unknown setting {key!r}; the settings are {', '.join(KEYS)}")
        try:
            validated[key] = msgspec.convert(value, _TYPES.get(key, Any), strict=False)
        except ValueError as error:
            reason = str(error).replace("`", "").partition(" - at $")[0]
            if choices := getattr(msgspec.inspect.type_info(_TYPES[key]), "values", None):
                reason = f"choose {', '.join(map(str, choices))}"
            raise HolisticError(f"{key} cannot be {format_value(value)}: {reason}") from None
    return validated


def format_value(value: object) -> str:
    """Return `repr(value)`, truncated to 60 characters."""
    try:
        return f"{value!r:.60}"
    except ValueError, RecursionError:  # Python prints no number of thousands of digits
        return "<value too large to print>"
