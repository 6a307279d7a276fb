"""Windows, network shares and Slurm, tested with mocks."""

import os
import sqlite3
import sys
from contextlib import suppress
from pathlib import Path, PureWindowsPath

import jax
import pytest

from holistic_jax import HolisticError, Index, cli, distributed
from holistic_jax.cli.messages import show_terminal_progress


def test_piped_output_is_not_redirected_on_windows(capsys, monkeypatch):
    monkeypatch.setattr(os.path, "sameopenfile", lambda *_: True)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with show_terminal_progress():
        print("a row")
    assert capsys.readouterr().out == "a row\n"


@pytest.mark.parametrize(("argv", "expected"), [(["classify", "*.jpg"], None), ([], ["--help"])])
def test_typer_reads_argv_to_expand_wildcards(monkeypatch, argv, expected):
    calls = []
    monkeypatch.setattr(cli, "app", lambda line, *_, **__: calls.append(line))
    monkeypatch.setattr(sys, "argv", ["holistic", *argv])
    assert (cli.run_command_line(), calls) == (0, [expected])


def test_index_opens_on_network_share(tiny_model, tmp_path, monkeypatch):
    connect = sqlite3.connect
    monkeypatch.setattr(sqlite3, "connect", lambda file, **options: connect(file, **options))
    monkeypatch.setattr(Path, "as_uri", lambda _: PureWindowsPath("//nas/a/x.index").as_uri())
    assert len(Index(tmp_path / "x.index", tiny_model)) == 0


def test_sql_error_does_not_suggest_deleting_index(tiny_model, tmp_path, monkeypatch):
    index, connect = Index(tmp_path / "x.index", tiny_model), sqlite3.connect
    monkeypatch.setattr(sqlite3, "connect", lambda *_, **__: connect(":memory:").execute("OPEN"))
    with pytest.raises(HolisticError, match="cannot be used") as failure:
        len(index)
    assert "delete it" not in str(failure.value)


@pytest.mark.parametrize(
    ("tasks", "expected"), [("4", (4, 3, "deactivate")), ("16", (None, None, "slurm"))]
)
def test_slurm_task_gets_every_gpu_unless_it_shares_its_node(monkeypatch, tasks, expected):
    """JAX's own detection gives each task the one GPU of its local number."""
    calls = []

    def initialize(_, processes, process_id, cluster_detection_method, **__):
        calls.append((processes, process_id, cluster_detection_method))
        raise RuntimeError

    slurm = {"SLURM_NTASKS": tasks, "SLURM_STEP_NUM_NODES": "4", "SLURM_PROCID": "3"}
    monkeypatch.setattr(os, "environ", slurm)
    monkeypatch.setattr(jax.distributed, "initialize", initialize)
    with suppress(HolisticError), distributed("127.0.0.1:7700"):
        pass
    assert calls == [expected]
    assert os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"
