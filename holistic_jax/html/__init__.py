"""Write self-contained HTML pages. Templates escape every value."""

import base64
import math
from collections.abc import Iterable
from pathlib import Path

import cv2
from jinja2 import Environment, PackageLoader, StrictUndefined

from holistic_jax.errors import HolisticError
from holistic_jax.features.patches import AreaSize
from holistic_jax.images.reading import ImageSource, read_image
from holistic_jax.storage.inputs import FilePath
from holistic_jax.storage.outputs import check_output, write_atomically

THUMBNAIL_SIZE = AreaSize(208, enlarge=False)  # 240 × 180 at an aspect ratio of 4:3


def check_page_output(path: FilePath, page_type: str, inputs: Iterable[FilePath] = ()) -> None:
    """Raise unless `path` is new, or has the generator tag of `page_type`, and is not an input."""
    tag = f'name="generator" content="holistic-jax {page_type}"'

    def has_generator_tag(existing_path: Path) -> bool:
        with existing_path.open("rb") as file:
            return tag.encode() in file.read(1024)

    check_output(path, f"an earlier {page_type}", has_generator_tag, inputs)


def write_page(template: str, path: FilePath, /, **values: object) -> None:
    """Render a `template` of this package to `path`. Iterators among `values` are streamed."""
    environment = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["format_number"] = _format_number
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8", errors="backslashreplace") as file,
    ):
        file.writelines(environment.get_template(template).generate(values))


def encode_thumbnail_url(image: ImageSource) -> str:
    """Return a JPEG thumbnail as a data URL, or "" if `image` is unreadable."""
    try:
        pixels = read_image(image, THUMBNAIL_SIZE)
    except HolisticError:
        return ""
    return encode_data_url("jpeg", cv2.imencode(".jpg", pixels[..., ::-1])[1].tobytes())


def encode_data_url(image_format: str, content: bytes) -> str:
    """Return the image file `content` as a data URL."""
    return f"data:image/{image_format};base64,{base64.b64encode(content).decode()}"


def _format_number(value: float, format_spec: str) -> str:
    return "undefined" if math.isnan(value) else format(value, format_spec)
