"""Detection of the top-level files that list a data set's images, in any format."""

import io
import re
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path

from holistic_jax.data.directories import IMAGE_SUFFIXES, walk_files
from holistic_jax.data.label_file import MAX_LABEL_FILE_BYTES
from holistic_jax.data.text import normalise_cell
from holistic_jax.errors import HolisticError, collect_reports
from holistic_jax.storage.inputs import open_input

_TABLE_SUFFIX = re.compile(r"(?i)\.(csv|tsv|jsonl?|txt|xls[xm]?|ods|xml|ya?ml)")
# The first record of what `classify`, `audit`, `search` and `sort` write.
_COMMAND_OUTPUT = re.compile(
    r"(\[\s*)?(?=.*\b(probability|score)\b).*\b(unfamiliar|suggested|destination|query)\b"
)
_CELL = re.compile(r"""[^\x00-\x1f,;:|"<>/\\?]+""")


def find_image_tables(root: str, paths: list[str]) -> list[str]:
    """Return the `paths` that name images under `root`, with or without their suffixes."""
    if not (tables := [path for path in paths if _TABLE_SUFFIX.fullmatch(Path(path).suffix)]):
        return []
    with collect_reports():  # loading the images emits the same reports
        files = [Path(normalise_cell(path)) for path in walk_files(root, set())]
    images = [file for file in files if file.suffix in IMAGE_SUFFIXES]
    return [table for table in tables if _is_image_table(table, images)]


def _is_image_table(table: str, images: list[Path]) -> bool:
    if _COMMAND_OUTPUT.match(text := _read_text(table)):
        return False
    # A name may be a cell or a word, precede a label, or follow Label Studio's upload prefix.
    tokens = {
        normalise_cell(token)
        for cell in set(_CELL.findall(text))
        for token in (cell, *cell.split(), cell.rpartition(" ")[0], cell.partition("-")[2])
    }
    listed = [image for image in images if image.name in tokens or image.stem in tokens]
    # Numbers occur in any table, and notes cite a few examples.
    name_count = sum(image.name in tokens or not image.stem.isdigit() for image in listed)
    min_name_count = text.count("\n") // 2 if table.lower().endswith(".txt") else 0
    has_id_column = re.match(r"(?i).*(id|image|file|name)\b", text[:4096])
    row_count = min(text.count("\n"), len(images)) if has_id_column else len(images)
    return name_count > min_name_count or len({image.stem for image in listed}) > row_count // 2


def _read_text(path: str) -> str:
    """Return the leniently decoded text of a file or workbook, or "" if it is unreadable."""
    content = b""
    with suppress(HolisticError), open_input(path, MAX_LABEL_FILE_BYTES) as file:
        content = file.read()
    with (
        suppress(zipfile.BadZipFile, zlib.error, EOFError, RuntimeError),
        zipfile.ZipFile(io.BytesIO(content)) as workbook,
    ):
        if sum(member.file_size for member in workbook.infolist()) <= MAX_LABEL_FILE_BYTES:
            content = re.sub(rb"<[^<>]*>", b",", b"".join(map(workbook.read, workbook.namelist())))
    return content.replace(b"\0", b"").decode(errors="replace")
