import html
import json
import os
import re
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from scipy.special import log_softmax

from holistic_jax import HolisticError
from holistic_jax.evaluation import evaluate
from holistic_jax.pipeline.pipeline import Prediction

NAMES = ["<b>x", "[red]x", "$x^$", 'a,"b', "caf\udce9", "long" * 30]


@pytest.fixture(scope="module")
def evaluation(tiny_model, tiny_unseen):
    result = evaluate(tiny_model, *tiny_unseen)
    return replace(result, pipeline=replace(result.pipeline, classes=NAMES, concepts=NAMES))


@pytest.fixture(scope="module")
def report(evaluation, tmp_path_factory):
    path = tmp_path_factory.mktemp("report") / "report.html"
    evaluation.save_report(path, "<script>title", ["<i>note"])
    return path


def test_report_is_self_contained_and_escapes_text(report, evaluation):
    page = report.read_text("utf-8")
    assert not re.search(r"<b>x|<script|<i>note|https?://", page)
    assert all(name in html.unescape(page) for name in [*NAMES[:4], "<script>title"])
    assert all(url.startswith("data:image/") for url in re.findall(r'(?:src|href)="(.*?)"', page))
    assert f"<b>{evaluation.context.accuracy:.1%}</b>" in page


def test_report_lists_most_confident_errors(report, tiny_model, tiny_unseen):
    images, labels = tiny_unseen
    confidence = tiny_model.predict_proba(images).max(1)
    error_indices = sorted(
        np.flatnonzero(tiny_model.predict(images) != labels), key=confidence.item
    )
    shown_indices = re.findall(r"<small>image (\d+)</small>", report.read_text("utf-8"))
    assert list(map(int, shown_indices)) == error_indices[::-1][:12] != []


@pytest.mark.parametrize("agree", [True, False])
def test_layers_that_agree_share_one_column(evaluation, agree, tmp_path):
    predictions = evaluation.predictions
    predictions = predictions._replace(log_smn=np.roll(predictions.log_cmn, int(not agree), 1))
    replace(evaluation, predictions=predictions).save_report(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert ("bar appearance" in page, "appearance alone:" in page) == (not agree, not agree)


def test_report_handles_hundreds_of_tags(evaluation, tmp_path):
    rng = np.random.default_rng(0)
    tags = [f"word{index}" for index in range(371)]
    y_true = rng.random((len(evaluation.images), 371)).argsort(1) < 3
    log_probabilities = log_softmax(2 * y_true + rng.normal(size=y_true.shape), 1)
    multilabel = replace(
        evaluation,
        pipeline=replace(evaluation.pipeline, classes=tags, concepts=tags),
        truth=y_true,
        predictions=Prediction(
            log_probabilities, log_probabilities, evaluation.predictions.unfamiliar
        ),
        has_captions=True,
    )
    multilabel.save_report(tmp_path / "words.html")
    page = (tmp_path / "words.html").read_text("utf-8")
    assert f"F1<b>{multilabel.context.annotation.f1:.3f}</b>" in page
    assert page.count(">undefined") == 2 * (~y_true.any(0)).sum()  # the layers agree
    assert len(page) < 2 * 2**20


@pytest.mark.filterwarnings("ignore:classes with no test image")
@pytest.mark.parametrize("count", [1, 2])
def test_report_handles_few_images_and_reused_appearance(tiny_model, tiny_unseen, count, tmp_path):
    pipeline = replace(tiny_model.pipeline_, concepts=NAMES)
    result = evaluate(pipeline, *(part[::10][:count] for part in tiny_unseen))
    assert result.appearance is None
    result.save_report(tmp_path / "few.html")
    page = (tmp_path / "few.html").read_text("utf-8")
    assert "the appearance layer predicts no class" in page
    assert not re.search(r"\bnan\b", re.sub(r'src=".*?"', "", page))


def test_report_does_not_overwrite_unrelated_file(evaluation, tmp_path):
    (page := tmp_path / "index.html").write_text("<html>mine")
    with pytest.raises(HolisticError, match="not an earlier report"):
        evaluation.save_report(page)
    assert page.read_text() == "<html>mine"


LAYOUT_SCRIPT = """<script>onload = () => document.body.textContent = JSON.stringify(
  [...document.querySelectorAll("iframe")].map(({contentDocument: page}) => ({
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    narrowest: Math.min(...[...page.images].map(image => image.naturalWidth && image.width)),
    images: page.images.length,
    heading: page.querySelector("h1").textContent,
  })))</script>"""


def test_report_layout_fits_desktop_and_phone_widths(report, tmp_path):
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("no chromium on PATH")
    # Frames give exact widths; a headless window is never as narrow as a phone.
    source = html.escape(report.read_text("utf-8"))
    frames = "".join(f'<iframe width={w} srcdoc="{source}"></iframe>' for w in (1280, 360))
    (page := tmp_path / "frames.html").write_text(
        f"<meta charset=utf-8>{frames}{LAYOUT_SCRIPT}", "utf-8"
    )
    disabled = "gpu", "quic", "background-networking", "component-update", "sync"
    flags = ["--headless", "--no-first-run", *(f"--disable-{feature}" for feature in disabled)]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("--no-sandbox")
    command = [chromium, *flags, f"--user-data-dir={tmp_path}/user", "--dump-dom", page.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=300, check=True).stdout
    desktop, phone = json.loads(html.unescape(re.search(r"<body>(.*)</body>", dom, re.S)[1]))
    for layout in (desktop, phone):
        assert (layout["overflow"], layout["heading"]) == (0, "<script>title")
        assert layout["images"] > 20
        assert layout["narrowest"] > 90
