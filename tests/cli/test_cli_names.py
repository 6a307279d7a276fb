import json

import pytest
from PIL import Image

from holistic_jax import ContextModel
from holistic_jax.cli import run_command_line


@pytest.fixture
def holistic(tmp_path, monkeypatch, capsys, tiny_unseen, tiny_network):
    """Run a command next to the class directories in `inbox`. Return its JSON or its error."""
    monkeypatch.chdir(tmp_path)
    for index, (pixels, label) in enumerate(list(zip(*tiny_unseen, strict=True))[::5]):
        (tmp_path / "inbox" / label).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(tmp_path / "inbox" / label / f"{index}.png")

    def run_command(line):
        weights = ["--weights", tiny_network("siglip")]
        status = run_command_line([*line.split(), *weights, "--json"])
        out, err = capsys.readouterr()
        return err if status else json.loads(out)

    return run_command


def test_zero_shot_fit_on_unlabelled_images_is_counted_by_evaluate(holistic, tiny_unseen, tmp_path):
    first, *others = sorted(set(tiny_unseen[1]))
    (tmp_path / "names.txt").write_text("\r\n\r\n ".join(others), "utf-8-sig")
    (row,) = holistic(f"fit --name {first} --names names.txt --unlabelled inbox -o model")
    assert (row["classes"], row["trained_on"], row["unlabelled"]) == (6, 0, 12)
    assert ContextModel.load("model").classes_.tolist() == [first, *others]
    metrics = {row["metric"]: row["context"] for row in holistic("evaluate model inbox")}
    assert (metrics["images"], metrics["images_seen_unlabelled"]) == (12, 12)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "pass DATA, --name, --names or --unlabelled"),
        ("--unlabelled inbox", "at least 20 different images; got 12"),
        ("--unlabelled inbox --recipe fast", "needs a text encoder; use the recipe siglip"),
        ("--unlabelled inbox --vocabulary empty.txt", "empty.txt holds no name"),
        ("inbox --classes 3", "n_classes (--classes) is for discovery"),
        ("--name a --name b --recipe fast", "use the recipe siglip"),
        ("--name a,b", "'a,b' is the only name"),
        ("--names absent.txt", "absent.txt: "),
        ("--names empty.txt", "empty.txt holds no name"),
        ("--name a --name b --unlabelled absent", "no unlabelled image was found in absent"),
    ],
)
def test_invalid_input_prints_error_and_writes_no_model(holistic, options, message, tmp_path):
    (tmp_path / "empty.txt").write_text("\n")
    assert message in holistic(f"fit {options} -o model")
    assert not (tmp_path / "model").exists()
