"""The base class of every pipeline stage's configuration."""

from typing import Annotated

from msgspec import Meta, Struct

Fraction = Annotated[float, Meta(ge=0, le=1)]


class Config(Struct, frozen=True):
    """One implementation of a stage. Its tag is its name in recipes, and its fields are their keys.

    Equal configs share compiled code. A saved model that lacks a field takes its default, so the
    default of a new field must preserve the earlier behaviour.
    """

    @classmethod
    def matches_choice(cls, choice: object) -> bool:
        """Return whether `choice`, a recipe's value for the stage, selects this class."""
        return isinstance(choice, str) and choice == cls.__struct_config__.tag
