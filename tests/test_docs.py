"""The manual's examples run, and its links lead somewhere."""

import re
import shlex
import subprocess
from pathlib import Path

import nbformat
import numpy as np
import pytest

from holistic_jax.cli import run_command_line

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("[a-z]*/*.md"))]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))


def read_page(page):
    if page.suffix == ".md":
        return page.read_text("utf-8")
    return "\n".join(cell.source for cell in nbformat.read(page, as_version=4).cells)


@pytest.fixture
def run_examples(tmp_path, monkeypatch, tiny_network):
    """Runs a page's first blocks, with random SigLIP weights, and returns the names they define."""
    monkeypatch.chdir(tmp_path)

    def run_page(page, max_blocks=None):
        names = {}
        for language, code in re.findall(r"```(\w+)\n(.*?)```", read_page(ROOT / page), re.S)[
            :max_blocks
        ]:
            if language == "python":
                exec(code, names)
                continue
            for line in code.splitlines():
                if line.startswith("holistic "):
                    uses_siglip = "--name " in line or "fit --unlabelled" in line
                    weights = ["--weights", tiny_network("siglip")] * uses_siglip
                    assert run_command_line(shlex.split(line, comments=True)[1:] + weights) == 0, (
                        line
                    )
                elif ".venv" not in line:  # those lines start these tests
                    subprocess.run(line, shell=True, check=True)
        return names

    return run_page


def test_the_examples_run(run_examples):
    guide = run_examples("docs/guide.md")
    assert guide["model"].score(guide["images"], guide["labels"]) > 0.6
    assert len(Path("labels.csv").read_text().splitlines()) == 1 + len(guide["images"])

    run_examples("docs/sorting.md")
    assert len(list(Path("sorted").glob("*/*.png"))) == len(guide["images"])
    assert run_examples("docs/search.md")["value"] > 0.5
    assert run_examples("docs/python.md", max_blocks=3)["slopes"].any()
    run_examples("docs/baselines.md", max_blocks=1)

    Path("new.index").unlink()  # it now holds another model than the README's
    readme = run_examples("README.md")
    assert readme["model"].score(guide["images"], guide["labels"]) > 0.6
    assert len(Path("named.csv").read_text().splitlines()) == 1 + len(guide["images"])


def test_a_users_context_is_fitted_compared_and_used(run_examples):
    names = run_examples("docs/programs.md", max_blocks=2)
    assert names["mine"].score(names["P"], names["classes"]) > 0.5
    assert np.isfinite(names["mine"].posterior_["log_likelihood"]["smn"]).all()


@pytest.mark.parametrize("page", PAGES + NOTEBOOKS, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_to_files_and_headings(page):
    for path, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", read_page(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if heading:
            titles = re.findall(r"^#+ (.*)", read_page(target), re.M)
            assert heading in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


def test_the_readme_leads_to_every_page():
    readme = read_page(ROOT / "README.md")
    assert not [page for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme]
