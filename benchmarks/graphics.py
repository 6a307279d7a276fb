"""Non-photographic images: noise, pages of text, charts and other graphics."""

import string
from itertools import product

import cv2
import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure


def draw_graphics(count_per_type: int = 20) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    return [
        draw(rng) for draw in (_draw_noise, _draw_text, _draw_chart) for _ in range(count_per_type)
    ]


def draw_held_out_graphics(count_per_type: int = 10) -> dict[str, list[np.ndarray]]:
    """Types that were not used to choose the scores or thresholds of `unfamiliar`."""
    rng = np.random.default_rng(0)
    generators = (
        _draw_text,
        _draw_scan,
        _draw_terminal,
        _draw_table,
        _draw_slide,
        _draw_qr_code,
        _draw_barcode,
        _draw_sketch,
        _draw_pie,
        _draw_rings,
    )
    return {
        draw.__name__.removeprefix("_draw_"): [draw(rng) for _ in range(count_per_type)]
        for draw in generators
    }


def _generate_letters(rng: np.random.Generator, count: int) -> str:
    return "".join(rng.choice(list(string.ascii_lowercase + " " * 6), count))


def _draw_noise(rng: np.random.Generator) -> np.ndarray:
    shape = *rng.integers(128, 640, 2), rng.choice([1, 3])
    return np.asarray(rng.normal(128, rng.uniform(30, 90), shape).clip(0, 255), np.uint8)


def _draw_text(rng: np.random.Generator) -> np.ndarray:
    page, size = np.full((800, 600, 3), rng.integers(225, 256), np.uint8), rng.uniform(0.4, 1.1)
    for top in range(50, 770, int(40 * size)):
        line = _generate_letters(rng, int(30 / size))
        cv2.putText(page, line, (30, top), cv2.FONT_HERSHEY_SIMPLEX, size, (20, 20, 20), 1)
    return page


def _draw_chart(rng: np.random.Generator) -> np.ndarray:
    canvas = FigureCanvasAgg(figure := Figure(figsize=(6, 4)))
    axes = figure.subplots()
    draw = (axes.plot, axes.bar, axes.scatter)[rng.integers(3)]
    for _ in range(rng.integers(1, 4)):
        draw(np.arange(20), rng.normal(size=20).cumsum())
    canvas.draw()
    return np.array(canvas.buffer_rgba())[..., :3]


def _draw_pie(rng: np.random.Generator) -> np.ndarray:
    canvas = FigureCanvasAgg(figure := Figure(figsize=(5, 4)))
    sizes = rng.uniform(1, 9, rng.integers(3, 9))
    figure.subplots().pie(sizes, labels=[_generate_letters(rng, 6) for _ in sizes])
    canvas.draw()
    return np.array(canvas.buffer_rgba())[..., :3]


def _draw_scan(rng: np.random.Generator) -> np.ndarray:
    """A page that is askew, blurred, yellowed and unevenly lit."""
    rotation = cv2.getRotationMatrix2D((300, 400), rng.uniform(-4, 4), 1)
    page = cv2.warpAffine(_draw_text(rng), rotation, (600, 800), borderMode=cv2.BORDER_REPLICATE)
    light = np.linspace(rng.uniform(0.75, 1), 1, 600)[:, None] * [1, 0.97, 0.88]
    page = (0.7 * cv2.GaussianBlur(page, (0, 0), 0.8) + 30) * light
    return np.asarray(rng.normal(page, 4).clip(0, 255), np.uint8)


def _draw_terminal(rng: np.random.Generator) -> np.ndarray:
    screen = np.full((480, 720, 3), 28, np.uint8)
    for top in range(16, 480, 18):
        colour = rng.integers(120, 256, 3).tolist()
        cv2.putText(screen, _generate_letters(rng, rng.integers(70)), (6, top), 0, 0.45, colour)
    return screen


def _draw_table(rng: np.random.Generator) -> np.ndarray:
    sheet, width = np.full((480, 640, 3), 255, np.uint8), rng.integers(60, 120)
    sheet[:22] = 200, 220, 240
    sheet[::22] = sheet[:, ::width] = 190
    for top, left in product(range(16, 480, 22), range(4, 640, width)):
        cv2.putText(sheet, str(rng.integers(10**5)), (left, top), 0, 0.4, (0, 0, 0))
    return sheet


def _draw_slide(rng: np.random.Generator) -> np.ndarray:
    slide = np.full((450, 800, 3), rng.integers(0, 200, 3), np.uint8)
    for top, size in ((70, 1.8), *((top, 0.9) for top in range(170, 420, 55))):
        cv2.putText(
            slide, _generate_letters(rng, int(35 / size)), (40, top), 0, size, (255,) * 3, 2
        )
    return slide


def _draw_qr_code(rng: np.random.Generator) -> np.ndarray:
    code = cv2.QRCodeEncoder.create().encode(_generate_letters(rng, rng.integers(5, 90)))
    return np.kron(code, np.ones((10, 10), np.uint8))


def _draw_barcode(rng: np.random.Generator) -> np.ndarray:
    label = np.full((300, 500), 255, np.uint8)
    label[40:240, 50:450] = np.repeat(255 * rng.integers(0, 2, 100), 4)
    return cv2.putText(label, str(rng.integers(10**11)), (90, 280), 0, 1.2, (0,), 2)


def _draw_sketch(rng: np.random.Generator) -> np.ndarray:
    headings = rng.normal(0, 0.3, (rng.integers(4, 25), 50)).cumsum(1)
    steps = np.stack([np.cos(headings), np.sin(headings)], -1)
    strokes = 6 * steps.cumsum(1) + rng.uniform(0, 400, (len(steps), 1, 2))
    paper = np.full((480, 640), 255, np.uint8)
    return cv2.polylines(paper, list(strokes.astype(np.int32)), False, (0,), rng.integers(1, 5))


def _draw_rings(rng: np.random.Generator) -> np.ndarray:
    radius = np.hypot(*(np.mgrid[:400, :400] - rng.integers(0, 400, (2, 1, 1))))
    return np.asarray(127 + 120 * np.sin(radius / rng.uniform(2, 15)), np.uint8)
