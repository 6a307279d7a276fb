"""The interface between feature extractors and appearance layers."""

import enum
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float, UInt8
from msgspec import Meta

from holistic_jax.config import Config
from holistic_jax.features.pixel_statistics import PixelStatistics
from holistic_jax.images.reading import MIN_SIDE, Interpolation
from holistic_jax.inference.arrays import is_cpu_backend, matmul
from holistic_jax.inference.compilation import compile_function

MAX_SIDE_RATIO = 11 / 8  # of the longer side to the working size; a 16:9 image keeps its full area


class Patches(NamedTuple):
    """The N patch slots of an image or a batch. The properties apply to a single image.

    Valid patches come first, sorted by row. Padding is finite.
    """

    descriptors: Float[Array | np.ndarray, "*B N D"]
    positions: Float[Array | np.ndarray, "*B N 2"]  # centre (row, column), from 0 to 1
    valid: Bool[Array | np.ndarray, "*B N"]
    pixel_statistics: PixelStatistics | None = None  # set by `stream`, not by the extractor

    @classmethod
    def from_means(cls, means: Float[np.ndarray, "B D"]) -> Self:
        """Return a batch in which each image is one patch: its mean descriptor."""
        return cls(means[:, None], means[:, None, :2] * 0, np.ones((len(means), 1), bool))

    @property
    def is_grey(self) -> Bool[Array, ""]:
        """Whether the image is monochrome; False without `pixel_statistics`."""
        return jnp.asarray(self.pixel_statistics.is_grey if self.pixel_statistics else False)

    @property
    def graphic_scores(self) -> Float[Array, " 3"]:
        """The result of `compute_graphic_scores`; zeros without `pixel_statistics`."""
        statistics = self.pixel_statistics
        return jnp.asarray(statistics.graphic_scores if statistics else [0.0] * 3)

    @property
    def pooling_weights(self) -> Float[Array, " N"]:
        """Each patch's weight in the mean over valid patches."""
        weights = jnp.asarray(self.valid, np.float32)
        return weights / weights.sum()

    @property
    def mean_descriptor(self) -> Float[Array, " D"]:
        """The mean over valid patches."""
        return matmul(self.pooling_weights, self.descriptors)


class DescriptorGroup(enum.Enum):
    """The meaning of a contiguous range of descriptor dimensions. Each is whitened separately."""

    SHAPE = enum.auto()  # the pattern inside the patch
    CONTRAST = enum.auto()  # the pattern's magnitude, in one or two dimensions
    COLOUR = enum.auto()  # uninformative in a grey image
    WHOLE = enum.auto()  # a global descriptor, equal for all patches of an image
    POSITION = enum.auto()  # appended to every descriptor


@dataclass(frozen=True)
class AreaSize:
    """A working size that preserves the aspect ratio."""

    side: int  # images are reduced to about side² pixels
    enlarge: bool = True  # whether smaller images are enlarged to that area
    min_side: int = MIN_SIDE  # a shorter side is stretched to this length

    def __call__(self, height: int, width: int) -> tuple[int, int]:
        """Return the target height and width."""
        scale = min(
            self.side / math.sqrt(height * width),
            self.side * MAX_SIDE_RATIO / max(height, width),
            math.inf if self.enlarge else 1,
        )
        height, width = (max(self.min_side, int(side * scale + 1e-6)) for side in (height, width))
        return height, width


@dataclass(frozen=True)
class SquareSize:
    """A network's working size, which ignores the aspect ratio."""

    side: int
    interpolation: Interpolation = "area"

    def __call__(self, height: int, width: int) -> tuple[int, int]:
        """Return the target height and width."""
        return self.side, self.side


class FeatureExtractor(Config, frozen=True):
    """The base class of extractors, which compute `Patches` from pixels."""

    is_expensive: ClassVar[bool] = False  # whether a disk cache is faster than recomputing patches
    has_text_encoder: ClassVar[bool] = False  # whether it implements `embed_text`

    @property
    def group_widths(self) -> dict[DescriptorGroup, int]:
        """The width of each descriptor group, in order."""
        raise NotImplementedError

    @property
    def working_size(self) -> AreaSize | SquareSize:
        """The function from an image's size to the size at which patches are extracted."""
        raise NotImplementedError

    @property
    def cpu_batch_size(self) -> int:
        """A batch size that amortises the call overhead and fits in the CPU's cache."""
        return 4

    def __call__(self, images: Sequence[np.ndarray]) -> Patches:
        """Return the patches of uint8 RGB images that are at their working size."""
        return self.extract_batch(jnp.asarray(np.stack(images)))

    def extract_batch(self, pixels: UInt8[Array, "B H W 3"]) -> Patches:
        """Return the patches of a batch of equally sized images. JAX can trace this method."""
        raise NotImplementedError

    def mirror_sample(
        self, sample: Float[np.ndarray, "N D+2"]
    ) -> Float[np.ndarray, "N D+2"] | None:
        """Return the descriptors and positions after a horizontal flip, or None if unsupported."""
        return None

    def drop_colour(self) -> Self:
        """Return an extractor that computes no colour group."""
        return self

    def load_weights(self, allow_download: bool = True) -> str:
        """Load any pretrained weights, and return their SHA-256, or "" if there are none.

        With allow_download=False, only the recipe's pinned weights may be downloaded.
        """
        return ""

    def check_text_encoder(self) -> None:
        """Raise `HolisticError` if a package that `embed_text` requires is not installed."""

    def hash_text_encoder(self) -> str:
        """Return a hash that identifies the weights of `embed_text`, without loading them all."""
        raise NotImplementedError

    def read_logit_bias(self) -> float:
        """Return the offset from a logit to the log odds that an image and a text match."""
        raise NotImplementedError

    def embed_text(self, texts: Sequence[str]) -> Float[np.ndarray, "texts D"]:
        """Return vectors of equal norm, whose dot products with a mean descriptor are logits."""
        raise NotImplementedError


class SizedExtractor(FeatureExtractor, frozen=True):
    """An extractor that works at about `size`² pixels, and preserves the aspect ratio."""

    size: Annotated[int, Meta(ge=32, le=1024)] = 256
    enlarge: bool = True

    @property
    def working_size(self) -> AreaSize:
        """The area-based size given by `size` and `enlarge`."""
        return AreaSize(self.size, self.enlarge)

    @property
    def cpu_batch_size(self) -> int:
        """From 1 to 8 images, with about 512² pixels in total."""
        return min(8, max(1, 512**2 // self.size**2))


def compile_batched(function: Callable[..., Any], *parameters: Any) -> Callable[..., Any]:
    """Compile `function(*parameters, patches)` for a batch of patches. `parameters` are pytrees."""
    return partial(_map_over_batch, jax.device_put(Partial(function, *parameters)))


@compile_function
def _map_over_batch(function: Partial, *batches: Any) -> Any:
    """Apply `function` to each image: sequentially on a CPU, and vectorised on an accelerator."""
    if is_cpu_backend():
        return jax.lax.map(lambda arguments: function(*arguments), batches)
    return jax.vmap(function)(*batches)
