"""Normalisation and formatting of table cells and class names."""

import unicodedata
from collections.abc import Iterable

from holistic_jax.errors import format_truncated


def to_nfc(text: str) -> str:
    """Return `text` in Unicode normal form C, in which accents are composed."""
    return unicodedata.normalize("NFC", text)


def strip_cell(cell: str) -> str:
    """Strip surrounding whitespace, byte-order marks and zero-width spaces."""
    return cell.strip().strip("\ufeff\u200b").strip()


def normalise_cell(cell: str) -> str:
    """Return a comparison key for `cell`: stripped, NFKC-normalised and case-folded."""
    return unicodedata.normalize("NFKC", strip_cell(cell)).casefold()


def format_cells(cells: Iterable[str]) -> str:
    """Quote and join the non-empty `cells` for a message, with at most 40 characters of each."""
    return format_truncated(repr(cell[:40]) for cell in cells if cell)
