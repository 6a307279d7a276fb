"""Runs notebooks on the real photos, and saves their outputs: all of them, or those named."""

import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import nbformat
from nbclient import NotebookClient
from traitlets.config import Config

NOTEBOOK_DIRECTORY = Path(__file__).parent


def refresh_notebook(path: Path, data: Path) -> None:
    """A notebook that fails is left as it was."""
    notebook = nbformat.read(path, as_version=4)
    environment = os.environ | {"HOLISTIC_DATA": str(data.resolve())}
    environment.pop("MPLBACKEND", None)  # it would keep figures out of the notebook
    # Two notices on import: tqdm's, by way of NumPyro, and ArviZ's daily one.
    environment["PYTHONWARNINGS"] = "ignore:IProgress not found,ignore::FutureWarning:arviz"
    with TemporaryDirectory() as sockets:  # in place of TCP ports, which other users could reach
        config = Config(KernelManager={"transport": "ipc", "ip": f"{sockets}/kernel"})
        client = NotebookClient(notebook, config=config, record_timing=False, coalesce_streams=True)
        client.execute(cwd=path.parent, env=environment)
    nbformat.write(notebook, path)


if __name__ == "__main__":
    if not os.environ.get("HOLISTIC_DATA"):
        sys.exit(f"Set HOLISTIC_DATA to the data that {NOTEBOOK_DIRECTORY / 'README.md'} describes")
    for path in map(Path, sys.argv[1:] or sorted(NOTEBOOK_DIRECTORY.glob("*.ipynb"))):
        print(path.name, flush=True)
        refresh_notebook(path, Path(os.environ["HOLISTIC_DATA"]))
