"""`python export.py dinov2|siglip DIRECTORY` prepares a network for the runtimes of `runtime.py`.

Each exported network takes an image's bytes, and gives the vector that its authors classify.
"""

# mypy: allow-untyped-calls, allow-subclassing-any, disable-error-code="import-not-found"

import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import openvino
import torch
import transformers
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.quantization.shape_inference import quant_pre_process

SHAPE = 1, 224, 224, 3


class Dinov2(torch.nn.Module):
    """The class token beside the mean patch token."""

    def __init__(self) -> None:
        super().__init__()
        self.network = transformers.Dinov2Model.from_pretrained("facebook/dinov2-small")

    def forward(self, pixels: Any) -> Any:
        mean, std = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
        images = ((pixels.float() / 255 - mean) / std).permute(0, 3, 1, 2)
        tokens = self.network(pixel_values=images).last_hidden_state
        return torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1)


class Siglip(torch.nn.Module):
    """The vision tower's pooled embedding."""

    def __init__(self) -> None:
        super().__init__()
        name = "google/siglip2-base-patch16-224"
        self.network = transformers.SiglipVisionModel.from_pretrained(name)

    def forward(self, pixels: Any) -> Any:
        images = (pixels.float() / 127.5 - 1).permute(0, 3, 1, 2)
        return self.network(pixel_values=images).pooler_output


def main(name: str, directory: str) -> None:
    network = {"dinov2": Dinov2, "siglip": Siglip}[name]().eval()
    example = torch.zeros(SHAPE, dtype=torch.uint8)
    converted = openvino.convert_model(network, example_input=example, input=list(SHAPE))
    openvino.save_model(converted, Path(directory, f"{name}.xml"))
    network.network.set_attn_implementation("eager")  # the default exports needless checks for NaN
    with TemporaryDirectory() as temporary_directory:
        exported = Path(temporary_directory, "plain.onnx")
        preprocessed = Path(temporary_directory, "folded.onnx")
        torch.onnx.export(
            network, (example,), exported, input_names=["pixels"], external_data=False
        )
        quant_pre_process(exported, preprocessed, skip_symbolic_shape=True)
        target = Path(directory, f"{name}.onnx")
        quantize_dynamic(preprocessed, target, ["MatMul"], per_channel=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
