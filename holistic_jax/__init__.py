"""Holistic context models in JAX: classify, annotate and search images."""

lazy from holistic_jax.curation.auditing import audit
lazy from holistic_jax.curation.sorting import sort
lazy from holistic_jax.data.dataset import load_dataset, load_sources
lazy from holistic_jax.errors import HolisticError, HolisticWarning, InputReport, collect_reports
lazy from holistic_jax.estimators.context_classifier import ContextClassifier
lazy from holistic_jax.estimators.context_model import ContextModel
lazy from holistic_jax.estimators.mixtures import DirichletMixture, GaussianMixture
lazy from holistic_jax.features.cache import cached_features
lazy from holistic_jax.parallel.processes import distributed
lazy from holistic_jax.progress import show_progress
lazy from holistic_jax.retrieval.index import Index

__all__ = [
    "ContextClassifier",
    "ContextModel",
    "DirichletMixture",
    "GaussianMixture",
    "HolisticError",
    "HolisticWarning",
    "Index",
    "InputReport",
    "audit",
    "cached_features",
    "collect_reports",
    "distributed",
    "load_dataset",
    "load_sources",
    "show_progress",
    "sort",
]
