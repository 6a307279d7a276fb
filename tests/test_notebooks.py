"""The notebooks are saved with their outputs, and their code runs without the real photos."""

import os
import re
import runpy
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import nbformat
import pytest
from matplotlib.figure import Figure

NOTEBOOK_DIRECTORY = Path(__file__).parents[1] / "notebooks"
NOTEBOOKS = sorted(NOTEBOOK_DIRECTORY.glob("*.ipynb"))
parametrize_notebooks = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def read_code_cells(path):
    return [cell for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "code"]


def read_outputs(path):
    return [output for cell in read_code_cells(path) for output in cell.outputs]


def test_every_notebook_is_listed():
    listed = re.findall(
        r"\]\((\S+\.ipynb)\)", (NOTEBOOK_DIRECTORY / "README.md").read_text("utf-8")
    )
    assert listed == [path.name for path in NOTEBOOKS]
    assert len(listed) == 7


@parametrize_notebooks
def test_notebook_is_saved_from_one_clean_run(path):
    counts = [cell.execution_count for cell in read_code_cells(path)]
    assert counts == list(range(1, len(counts) + 1))
    assert path.stat().st_size < 1_000_000
    outputs = read_outputs(path)
    assert sum("image/png" in output.get("data", {}) for output in outputs) >= 2
    for output in outputs:
        assert output.output_type != "error"
        assert output.get("name") != "stderr"
        text = output.get("text") or output.data["text/plain"]
        assert not re.search(r"(?<![\w/])/\w+/|\r|\x1b", text), "a path or a progress bar"


@parametrize_notebooks
@pytest.mark.filterwarnings("ignore::holistic_jax.HolisticWarning")  # of so few steps and draws
def test_a_notebook_runs_on_synthetic_scenes(path, tmp_path, monkeypatch, tiny_network):
    """In this process, whose compiled code the notebooks share with each other and the tests."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("HOLISTIC_DATA", raising=False)
    monkeypatch.syspath_prepend(NOTEBOOK_DIRECTORY)
    import photos

    monkeypatch.setattr(photos, "SIGLIP", {"weights": tiny_network("siglip")})
    figures, initialise = [], Figure.__init__
    monkeypatch.setattr(Figure, "__init__", lambda *a, **k: figures.append(initialise(*a, **k)))
    monkeypatch.setattr(plt, "show", plt.close)
    exec("\n".join(cell.source for cell in read_code_cells(path)), {})
    assert len(figures) >= 2
    assert not list(tmp_path.iterdir())


def test_refresh_requires_real_data_and_saves_outputs(tmp_path, monkeypatch):
    cell = nbformat.v4.new_code_cell("import os; print(os.environ['HOLISTIC_DATA'])")
    nbformat.write(nbformat.v4.new_notebook(cells=[cell]), path := tmp_path / "one.ipynb")
    monkeypatch.setattr(sys, "argv", ["refresh.py", str(path)])
    monkeypatch.delenv("HOLISTIC_DATA", raising=False)
    with pytest.raises(SystemExit, match="HOLISTIC_DATA"):
        runpy.run_path(str(NOTEBOOK_DIRECTORY / "refresh.py"), run_name="__main__")
    monkeypatch.setenv("HOLISTIC_DATA", os.curdir)
    runpy.run_path(str(NOTEBOOK_DIRECTORY / "refresh.py"), run_name="__main__")
    assert [output.text for output in read_outputs(path)] == [f"{Path.cwd()}\n"]
