"""Two processes on loopback, and two devices in one process, match a single device."""

import csv
import io
import json
import os
import socket
import subprocess
import sys
import time
from contextlib import suppress

import numpy as np
import pytest

from holistic_jax import ContextModel, HolisticError, distributed, load_dataset
from holistic_jax.cli import run_command_line
from holistic_jax.data.synthetic import write_scenes

SETTINGS = {"size": 64, "gaussians": 8, "max_patches": 4000}

FIT_SCRIPT = """
    import json, sys
    import jax, numpy as np
    from holistic_jax import distributed
    from holistic_jax.appearance.mixture_fitting import WeightedPoints, fit_mixture
    from holistic_jax.appearance.mixture_fitting import fit_sharded_mixture

    def print_fits():
        x = np.random.default_rng(0).normal(size=(2001, 4)).astype(np.float32)
        rows = WeightedPoints(x, np.float32(np.arange(2001) < 1500))
        arguments = jax.random.key(0), rows, 5, 0.01, 3
        fits = jax.device_get([fit_mixture(*arguments), fit_sharded_mixture(*arguments)])
        flat = [np.hstack([np.ravel(leaf) for leaf in jax.tree.leaves(fit)]) for fit in fits]
        print(json.dumps({"devices": jax.device_count(), "fits": np.array(flat).tolist()}))
"""


@pytest.fixture
def address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


@pytest.fixture
def start_python():
    """Start Python subprocesses, and kill any that are still running after the test."""
    started = []

    def start_process(*arguments):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        started.append(subprocess.Popen([sys.executable, *map(str, arguments)], **pipes))
        return started[-1]

    yield start_process
    for process in started:
        process.kill()
        process.communicate()


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    directory = tmp_path_factory.mktemp("distributed") / "images"
    write_scenes(directory, 12)
    return directory


def build_launch_options(address, process_id):
    return "--coordinator", address, "--processes", 2, "--process-id", process_id


def collect_outputs(processes):
    results = [process.communicate(timeout=300) for process in processes]
    assert [process.returncode for process in processes] == [0, 0], results
    return results


def test_two_process_mixture_fit_matches_unsharded_fit(start_python, address):
    main = f"\n    with distributed('{address}', 2, int(sys.argv[1])):\n        print_fits()"
    processes = [
        start_python("-c", f"if True:{FIT_SCRIPT}{main}", process_id) for process_id in (0, 1)
    ]
    for out, _ in collect_outputs(processes):
        result = json.loads(out)
        assert result["devices"] == 2
        np.testing.assert_allclose(*result["fits"], atol=1e-4)


def test_two_device_mixture_fit_matches_unsharded_fit(run_python, monkeypatch):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "2")
    result = json.loads(run_python(f"{FIT_SCRIPT}\n    print_fits()").stdout)
    assert result["devices"] == 2
    np.testing.assert_allclose(*result["fits"], atol=1e-4)


def test_two_process_fit_and_classify_match_single_process(
    start_python, address, dataset, tmp_path, tiny_unseen
):
    settings = [f"--set={key}={value}" for key, value in SETTINGS.items()]
    fit = "-m", "holistic_jax", "fit", dataset, "--recipe=fast", *settings
    collect_outputs(
        [
            start_python(*fit, "-o", tmp_path / f"{n}.holistic", *build_launch_options(address, n))
            for n in (0, 1)
        ]
    )
    assert os.listdir(tmp_path) == ["0.holistic"]
    distributed_model = ContextModel.load(tmp_path / "0.holistic")
    images, labels = load_dataset(dataset)
    single_model = ContextModel("fast", **SETTINGS).fit(images, labels)
    np.testing.assert_allclose(
        distributed_model.cmn(tiny_unseen[0]), single_model.cmn(tiny_unseen[0]), atol=0.02
    )

    (broken := tmp_path / "broken.jpg").write_text("not an image")
    classify = "-m", "holistic_jax", "classify", tmp_path / "0.holistic", broken, dataset
    (out, err), (other, _) = collect_outputs(
        [start_python(*classify, *build_launch_options(address, n)) for n in (0, 1)]
    )
    rows = list(csv.DictReader(io.StringIO(out)))
    assert [row["path"] for row in rows] == images
    assert [row["label"] for row in rows] == distributed_model.predict(images).tolist()
    assert other == ""
    assert "broken.jpg" in err


def test_each_process_computes_its_shard_and_receives_all_results(start_python, address):
    program = f"""if True:
        import json, sys
        from holistic_jax.parallel.processes import distributed, map_across_processes
        with distributed('{address}', 2, int(sys.argv[1])) as process_id:
            process_shard = lambda shard: [(item, process_id) for item in shard]
            print(json.dumps(list(map_across_processes(process_shard, range(300), str))))
    """
    first, second = (
        json.loads(out)
        for out, _ in collect_outputs([start_python("-c", program, n) for n in "01"])
    )
    items, owners = np.transpose(first)
    assert first == second
    assert items.tolist() == list(range(300))
    assert 0.4 < owners.mean() < 0.6


@pytest.mark.parametrize("killed_id", [0, 1])
def test_process_exits_when_peer_is_killed(
    start_python, address, dataset, tiny_model, killed_id, tmp_path
):
    tiny_model.save(model := tmp_path / "model.holistic")
    (directory := tmp_path / "many").mkdir()
    for index in range(20_000):
        (directory / f"{index}.png").symlink_to(next(dataset.glob("*/*")) if not index else "0.png")
    classify = "-m", "holistic_jax", "classify", model, directory, "-o", tmp_path / "labels.csv"
    processes = [start_python(*classify, *build_launch_options(address, index)) for index in (0, 1)]
    while not any(part.stat().st_size for part in tmp_path.glob(".*.part")):
        assert [process.poll() for process in processes] == [None, None]
        time.sleep(0.05)
    processes[killed_id].kill()
    _, err = processes[1 - killed_id].communicate(timeout=120)
    assert processes[1 - killed_id].returncode != 0
    assert "another process of this run stopped" in err or "Terminating process" in err
    assert "Traceback" not in err
    assert not (tmp_path / "labels.csv").exists()


def test_sigterm_exits_with_130_after_joining(start_python, address, dataset, tiny_model, tmp_path):
    tiny_model.save(model := tmp_path / "model.holistic")
    classify = "-m", "holistic_jax", "classify", model, *[dataset] * 300, "-o", tmp_path / "out.csv"
    process = start_python(*classify, "--coordinator", address, "--processes", 1, "--process-id", 0)
    while process.poll() is None and not any(tmp_path.glob(".*.part")):
        time.sleep(0.05)
    process.terminate()
    assert process.communicate(timeout=60)[0] == ""
    assert (process.returncode, os.listdir(tmp_path)) == (130, ["model.holistic"])


def test_sigterm_exits_with_130_while_waiting_for_a_peer(start_python, address):
    process = start_python(
        "-m", "holistic_jax", "classify", "model", "images", *build_launch_options(address, 0)
    )
    host, port = address.split(":")
    while process.poll() is None:
        with suppress(ConnectionRefusedError), socket.create_connection((host, int(port))):
            break
        time.sleep(0.05)
    time.sleep(0.2)  # from the start of the coordination service to the blocking call
    process.terminate()
    assert process.wait(timeout=30) == 130


def test_process_with_invalid_input_does_not_wait_for_peer(
    start_python, address, dataset, tiny_model, tmp_path
):
    tiny_model.save(model := tmp_path / "model.holistic")
    (output := tmp_path / "labels.csv").write_text("corrected")
    classify = "-m", "holistic_jax", "classify", model, dataset, "-o", output
    processes = [
        start_python(*classify, *build_launch_options(address, process_id)) for process_id in (0, 1)
    ]
    (_, err), _ = (process.communicate(timeout=120) for process in processes)
    assert "--force" in err
    assert processes[0].returncode == 1
    assert processes[1].returncode != 0


def test_invalid_launch_options_raise(dataset, tmp_path, capsys):
    with pytest.raises(HolisticError, match="HOST:PORT"), distributed("nowhere", 2, 0):
        pass
    arguments = ["fit", str(dataset), "-o", str(tmp_path / "model"), "--processes", "2"]
    assert run_command_line(arguments) == 1
    assert "--coordinator" in capsys.readouterr().err
