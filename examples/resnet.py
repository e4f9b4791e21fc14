"""The likeliest ImageNet classes of an image, by ResNet-18.

python examples/resnet.py photo.jpg
python examples/resnet.py photo.jpg --check    # Compares with PyTorch, so needs it.
"""

import argparse
import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
import numpy.typing as npt
from PIL import Image, ImageOps
from safetensors import SafetensorError
from safetensors.numpy import load_file

from opweave import dsl
from opweave.dsl import ops
from opweave.errors import DeviceError

Data = npt.NDArray[Any]
Weights = dict[str, Data]
Tensor = Any  # A traced value, or in the twin a PyTorch tensor.

BATCH_NORM = ("running_mean", "running_var", "weight", "bias")
EPSILON = 1e-5
TOLERANCE = 1e-3


class UsageError(Exception):
    """The model or the image cannot be used."""


def locate(model: str, name: str) -> Path:
    """A file of a model that is in a folder or on the Hugging Face hub."""
    if Path(model).is_dir():
        return Path(model, name)
    try:
        cached = huggingface_hub.try_to_load_from_cache(model, name)
        return Path(
            cached if isinstance(cached, str) else huggingface_hub.hf_hub_download(model, name)
        )
    except Exception as error:  # The hub passes on the exceptions of its HTTP library.
        raise UsageError(
            f"{model} is not a folder, and the hub did not give its {name}: {error}"
        ) from None


def load_model(model: str) -> tuple[dict[str, Any], Weights]:
    try:
        config = json.loads(locate(model, "config.json").read_bytes())
        if config.get("architecture") not in ("resnet18", "resnet34"):
            raise UsageError(f"{model} is not timm's resnet18 or resnet34")
        return config, load_file(locate(model, "model.safetensors"))
    except (OSError, ValueError, SafetensorError) as error:
        raise UsageError(f"cannot read the model {model}: {error}") from None


def load_image(path: Path, settings: dict[str, Any]) -> Data:
    """The image's centre as f32 `[1, height, width, 3]`, normalised as in training."""
    side = settings["input_size"][-1]
    outer = int(side / settings["crop_pct"])
    try:
        with Image.open(path) as file:
            upright = ImageOps.exif_transpose(file).convert("RGB")
    except OSError as error:
        raise UsageError(f"cannot read the image {path}: {error}") from None
    square, margin = ImageOps.fit(upright, (outer, outer)), (outer - side) // 2
    pixels = np.asarray(square)[None, margin : margin + side, margin : margin + side] / 255
    return np.asarray((pixels - settings["mean"]) / settings["std"], np.float32)


def blocks(weights: Weights) -> Iterator[tuple[str, int]]:
    """Each residual block's name and stride."""
    suffix = ".conv1.weight"
    for name in sorted(key.removesuffix(suffix) for key in weights if key.endswith(suffix)):
        yield name, 2 if f"{name}.downsample.0.weight" in weights else 1


def resnet(weights: Weights, images: Tensor) -> Tensor:
    """The logits of NHWC images."""

    def conv_norm(x: Tensor, conv: str, norm: str, stride: int = 1) -> Tensor:
        # These ops read only weights, so they run once and not on every call.
        mean, variance, gamma, beta = (ops.constant(weights[f"{norm}.{p}"]) for p in BATCH_NORM)
        scale = gamma * ops.rsqrt(variance + EPSILON)
        filter = ops.permute(weights[f"{conv}.weight"], [2, 3, 1, 0]) * scale
        padding = [filter.shape[0] // 2] * 4
        return ops.conv2d(x, filter, (stride, stride), padding=padding, bias=beta - mean * scale)

    x = ops.max_pool2d(ops.relu(conv_norm(images, "conv1", "bn1", 2)), (3, 3), 2, padding=1)
    for name, stride in blocks(weights):
        y = ops.relu(conv_norm(x, f"{name}.conv1", f"{name}.bn1", stride))
        if stride > 1:
            x = conv_norm(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
        x = ops.relu(conv_norm(y, f"{name}.conv2", f"{name}.bn2") + x)
    features = ops.flatten(ops.mean(x, (1, 2)), 1)
    return features @ ops.transpose(weights["fc.weight"], 0, 1) + weights["fc.bias"]


def pytorch_twin(weights: Weights, images: Data) -> Data:
    """The same network in PyTorch, with its batch norms left unfolded."""
    try:
        import torch
        from torch.nn import functional
    except ImportError as error:
        raise UsageError(f"--check needs torch: {error}") from None
    tensors = {name: torch.tensor(array) for name, array in weights.items()}

    def conv_norm(x: Tensor, conv: str, norm: str, stride: int = 1) -> Tensor:
        filter = tensors[f"{conv}.weight"]
        mean, variance, gamma, beta = (tensors[f"{norm}.{part}"] for part in BATCH_NORM)
        x = functional.conv2d(x, filter, None, stride, filter.shape[-1] // 2)
        return functional.batch_norm(x, mean, variance, gamma, beta, eps=EPSILON)

    x = conv_norm(torch.tensor(images).permute(0, 3, 1, 2), "conv1", "bn1", 2).relu()
    x = functional.max_pool2d(x, 3, 2, 1)
    for name, stride in blocks(weights):
        y = conv_norm(x, f"{name}.conv1", f"{name}.bn1", stride).relu()
        if stride > 1:
            x = conv_norm(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
        x = (conv_norm(y, f"{name}.conv2", f"{name}.bn2") + x).relu()
    logits = functional.linear(x.mean((2, 3)), tensors["fc.weight"], tensors["fc.bias"])
    return np.asarray(logits.numpy())


def classify(model: str, path: Path, check: bool, device: str = "cpu") -> bool:
    config, weights = load_model(model)
    images = load_image(path, config["pretrained_cfg"])

    @dsl.graph(device=device)
    def predict(images: Tensor) -> tuple[Tensor, Tensor]:
        logits = resnet(weights, images)
        return logits, ops.softmax(logits[0])

    logits, chances = map(np.asarray, predict(images))
    names = config.get("label_names")
    for index in np.argsort(-chances)[:5]:
        print(f"{chances[index]:6.1%}  class {index}" + (f": {names[index]}" if names else ""))
    if not check:
        return True
    error = float(np.abs(logits - pytorch_twin(weights, images)).max())
    print(f"{'passed' if error <= TOLERANCE else 'FAILED'}: logits within {error:.1e} of PyTorch's")
    return error <= TOLERANCE


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description="The likeliest ImageNet classes of an image.")
    parser.add_argument("image", type=Path, help="a file in any format that Pillow reads")
    parser.add_argument("--model", default="timm/resnet18.a1_in1k", help="a hub name or a folder")
    parser.add_argument("--check", action="store_true", help="compare the logits with PyTorch's")
    parser.add_argument(
        "--device", default="cpu", help="cpu, cuda, vulkan or opencl (default: %(default)s)"
    )
    args = parser.parse_args(argv)
    try:
        return 0 if classify(args.model, args.image, args.check, args.device) else 1
    except (UsageError, DeviceError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
