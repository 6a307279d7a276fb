"""Locates a pretrained checkpoint on disk or on the Hugging Face hub, and reads its tensors."""

import errno
import hashlib
import importlib
import math
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, cast

import jax
import numpy as np
from jaxtyping import Array, Float
from safetensors import SafetensorError, safe_open
lazy import huggingface_hub
lazy from huggingface_hub import constants

from holistic_jax.errors import HolisticError, warn
from holistic_jax.features.network_config import CONFIG_FILE
from holistic_jax.features.transformer import Block, Dense, LayerConfig, MlpBlock, Transformer
from holistic_jax.inference.precision import get_fast_dtype
from holistic_jax.progress import pause_progress

WEIGHTS_FILE = "model.safetensors"
DISK_ERRNOS = errno.EACCES, errno.EROFS, errno.ENOSPC, errno.EDQUOT


class CheckpointReader:
    """Builds layers from an open safetensors file, and validates each tensor that it reads."""

    def __init__(self, file: Any, bfloat16: bool, config_path: Path) -> None:
        self.file, self.bfloat16, self.config_path = file, bfloat16, config_path
        self.names = set(file.keys())
        self.unread_names = set(self.names)
        # Models store this hash for SigLIP, so the order of its reads must not change.
        self.digest = hashlib.sha256()

    def read_tensor(self, name: str) -> np.ndarray:
        """Return a tensor as float32. Raise `ValueError` if it is missing or not finite."""
        if name not in self.names:
            raise ValueError(f"missing tensor {name}")
        values = np.ascontiguousarray(self.file.get_tensor(name), np.float32)
        if not np.isfinite(values).all():
            raise ValueError(f"{name} is not finite")
        self.unread_names.discard(name)
        self.digest.update(values.data)
        return values

    def list_layer_prefixes(self, prefix: str) -> list[str]:
        """Return `prefix.0`, `prefix.1` and so on, one for each layer in the file."""
        names = {name.removeprefix(f"{prefix}.") for name in self.names if name.startswith(prefix)}
        return [f"{prefix}.{index}" for index in range(len({name.split(".")[0] for name in names}))]

    def read_dense(self, *names: str, norm: str = "", scale: str = "") -> Dense:
        """Concatenate the layers `names`; fold in a preceding `norm` and a following `scale`."""
        weight = np.concatenate([self.read_tensor(f"{name}.weight") for name in names])
        bias = np.concatenate([self.read_tensor(f"{name}.bias") for name in names])
        if weight.ndim == 4:  # a convolution, applied here to flattened patches
            weight = weight.transpose(0, 2, 3, 1).reshape(len(weight), -1)
        if norm:  # (x g + c) W + b = x (g W) + (c W + b)
            bias += weight @ self.read_tensor(f"{norm}.bias")
            weight *= self.read_tensor(f"{norm}.weight")
        if scale:  # (x W + b) s = x (W s) + b s
            factors = self.read_tensor(scale)
            weight, bias = weight * factors[:, None], bias * factors
        return self.build_dense(weight.T, bias)

    def build_dense(self, kernel: np.ndarray, bias: np.ndarray) -> Dense:
        """Copy a layer to the device. `bfloat16` rounds the kernel identically on all devices."""
        if self.bfloat16:
            kernel = kernel.astype("bfloat16").astype(get_fast_dtype(), copy=False)
        return Dense(to_device(kernel), to_device(bias))

    def read_mlp(self, prefix: str, norm: str, config: LayerConfig, scale: str = "") -> MlpBlock:
        """Read the MLP under `prefix`. `norm` is relative to `prefix`; `scale` is a full name."""
        expand = self.read_dense(f"{prefix}.mlp.fc1", norm=f"{prefix}.{norm}")
        return MlpBlock(expand, self.read_dense(f"{prefix}.mlp.fc2", scale=scale), config)

    def read_transformer(
        self, positions: np.ndarray, blocks: Iterable[Block], final_norm: str, config: LayerConfig
    ) -> Transformer:
        """Consume `blocks`, then read the layer norm `final_norm`."""
        blocks = tuple(blocks)
        gain = to_device(self.read_tensor(f"{final_norm}.weight"))
        bias = to_device(self.read_tensor(f"{final_norm}.bias"))
        return Transformer(to_device(positions), blocks, gain, bias, config)


def compute_network_hash(weights_hash: str, config: LayerConfig) -> str:
    """Return a SHA-256 that identifies the weights together with any non-default `config`."""
    if config == LayerConfig():
        return weights_hash
    key = f"{weights_hash} {config.head_width} {config.epsilon}"
    return hashlib.sha256(key.encode()).hexdigest()


def to_device(values: np.ndarray) -> Array:
    """Return a concrete device array even during tracing, so that it can be cached."""
    with jax.ensure_compile_time_eval():
        return cast(Array, jax.device_put(np.ascontiguousarray(values)))


def interpolate_position_embeddings(
    positions: Float[np.ndarray, "T D"], grid_size: int
) -> Float[np.ndarray, "grid_size**2 D"]:
    """Resize a square grid of position embeddings to `grid_size` × `grid_size`."""
    matrix = _build_bicubic_matrix(math.isqrt(len(positions)), grid_size)
    return np.asarray(np.kron(matrix, matrix) @ positions, np.float32)


def _build_bicubic_matrix(old_size: int, new_size: int) -> Float[np.ndarray, "new_size old_size"]:
    """Return PyTorch's bicubic resize of one axis: Keys' kernel, a = −0.75, replicated edges.

    `jax.image.resize` uses a = −0.5, which gives different tokens.
    """
    a, rows = -0.75, np.arange(new_size)[:, None]
    centres = (rows + 0.5) * old_size / new_size - 0.5
    taps = np.floor(centres).astype(int) + np.arange(-1, 3)
    d = np.abs(taps - centres)
    weights = np.where(d <= 1, (a + 2) * d**3 - (a + 3) * d**2 + 1, a * (d - 1) * (d - 2) ** 2)
    matrix = np.zeros((new_size, old_size))
    np.add.at(matrix, (rows, taps.clip(0, old_size - 1)), weights)
    return matrix


class PretrainedCheckpoint(NamedTuple):
    """A recipe's pinned weights. Other weights are downloaded only if the user names them."""

    name: str
    revision: str
    extra: str  # the packaging extra that installs the hub client
    download_size: str
    files: tuple[str, ...] = (WEIGHTS_FILE,)
    required_modules: tuple[str, ...] = ()  # checked before a download

    @property
    def download_instructions(self) -> str:
        """The manual alternative to an automatic download."""
        return (
            f"download https://huggingface.co/{self.name}/resolve/{self.revision}/"
            f"{' and '.join(self.files)}, and pass the directory as --weights or weights="
        )

    def build_error(self, cause: str, remedy: str = "") -> HolisticError:
        """Return an error that gives `cause`, any `remedy`, and the download instructions."""
        remedies = filter(None, [remedy, self.download_instructions])
        return HolisticError(f"{cause}: {', or '.join(remedies)}")

    def require_module(self, module_name: str, purpose: str, alternative: str = "") -> None:
        """Raise `HolisticError` with the installation command if `module_name` fails to import."""
        try:
            importlib.import_module(module_name)
        except ImportError as error:
            raise HolisticError(
                f"{purpose} requires the package {module_name}, of the {self.extra} extra: "
                f"run pip install '.[{self.extra}]' in a clone{alternative}"
            ) from error

    def locate_file(
        self,
        source: str,
        allow_download: bool = True,
        file: str = WEIGHTS_FILE,
        commit: str | None = None,
    ) -> Path:
        """Return the path of `file` for `source`, which is a local path or a hub repository.

        Download it only if the hub cache lacks it. `commit` applies to an unpinned repository.
        """
        path = Path(source).expanduser()
        if path.is_file():
            return path if file == WEIGHTS_FILE else path.with_name(file)
        if path.is_dir() or path.is_absolute() or source.startswith("."):
            return path / file
        purpose = f"{source} is not a directory, and downloading it"
        self.require_module("huggingface_hub", purpose, f", or {self.download_instructions}")
        revision = self.revision if source == self.name else commit
        try:
            cached_path = huggingface_hub.try_to_load_from_cache(source, file, revision=revision)
            if isinstance(cached_path, str):
                return Path(cached_path)
            if not (allow_download or revision):
                raise HolisticError(
                    f"it needs the weights {source!r:.200}, which are not downloaded by default; "
                    "if you trust them, pass that name as --weights or weights="
                )
            return self._download_file(source, file, revision)
        except HolisticError:
            raise
        except Exception as error:  # the hub's HTTP and transfer clients share no base class
            if isinstance(error, OSError) and (error.filename or error.errno in DISK_ERRNOS):
                cache = f"the Hugging Face cache {constants.HF_HUB_CACHE}"
                cause = f"cannot write {source} to {cache} ({error.strerror})"
                raise self.build_error(cause, "set HF_HUB_CACHE to a writable directory") from error
            cause = f"{source} is not a directory, and its download failed ({type(error).__name__})"
            remedy = "check the name and the connection to the Hugging Face hub"
            raise self.build_error(cause, remedy) from error

    def _download_file(self, source: str, file: str, revision: str | None) -> Path:
        """Check the offline mode, the required packages and the cache directory, then download."""
        cache_directory = Path(constants.HF_HUB_CACHE)
        if huggingface_hub.is_offline_mode():
            raise self.build_error(
                f"{source} is not a directory, {cache_directory} lacks its {file}, and offline "
                "mode disables downloads",
                "unset HF_HUB_OFFLINE and TRANSFORMERS_OFFLINE",
            )
        for module_name in self.required_modules:
            self.require_module(module_name, source)
        cache_directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=cache_directory).close()
        if revision and file == WEIGHTS_FILE:
            warn(f"fetching {source} from the Hugging Face hub, once: {self.download_size}")
        with pause_progress():
            return Path(huggingface_hub.hf_hub_download(source, file, revision=revision))

    @contextmanager
    def open_reader(self, source: str, bfloat16: bool) -> Iterator[CheckpointReader]:
        """Open the weights of `source`. Report errors in the `with` block as faults of the file."""
        path = self.locate_file(source)
        if source != self.name:  # the pinned network's configuration is the default
            with suppress(HolisticError):  # `read_layer_config` handles a missing file
                self.locate_file(source, file=CONFIG_FILE, commit=path.parent.name)
        try:
            # Unlike `safe_open`, `open` raises an `OSError` that has a `strerror`.
            with path.open("rb"), safe_open(path, "numpy") as file:
                yield CheckpointReader(file, bfloat16, path.with_name(CONFIG_FILE))
        except HolisticError:
            raise
        except OSError as error:
            raise self.build_error(f"cannot read {path} ({error.strerror})") from error
        except SafetensorError as error:
            raise self.build_error(f"{path} is damaged or not a safetensors file") from error
        except (IndexError, TypeError, ValueError) as error:
            network, reason = self.name.partition("/")[2], str(error).splitlines()[0]
            raise self.build_error(f"{path} is not a {network} checkpoint ({reason})") from error
