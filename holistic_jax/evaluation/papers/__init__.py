"""The experiments of the two papers, with the published values beside ours."""

from holistic_jax.evaluation.papers.reproduction import TABLES, format_settings_notice, reproduce

__all__ = ["TABLES", "format_settings_notice", "reproduce"]
