"""Recipes: TOML files of settings that select and configure each pipeline stage."""

from holistic_jax.recipes.loading import list_recipe_names, load_recipe, parse_setting
from holistic_jax.recipes.recipe import Recipe

__all__ = ["Recipe", "list_recipe_names", "load_recipe", "parse_setting"]
