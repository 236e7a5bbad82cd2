"""DINOv2 and U-Nets with free batch, height and width, exported to ONNX by torch as a user would export them.

python benchmarks/resampling_exports.py models/ dinov2-dynamo unet-bilinear-script
"""

import sys
from pathlib import Path

import torch
import transformers

from torch_exports import export, first_output_only

FREE_AXES = {0: "batch", 2: "height", 3: "width"}


def block(inputs, outputs):
    layers = []
    for width in (inputs, outputs):
        layers += [
            torch.nn.Conv2d(width, outputs, 3, padding=1),
            torch.nn.BatchNorm2d(outputs),
            torch.nn.ReLU(),
        ]
    return torch.nn.Sequential(*layers)


class UNet(torch.nn.Module):
    """It enlarges by a transposed convolution, or in one of `interpolate`'s modes. Any size will do."""

    def __init__(self, mode, widths=(32, 64, 128, 256), classes=5):
        super().__init__()
        steps = list(zip(widths[:0:-1], widths[-2::-1], strict=True))
        self.mode = mode
        self.down = torch.nn.ModuleList(map(block, (3, *widths), widths))
        if mode == "transposed":
            self.grow = torch.nn.ModuleList(
                torch.nn.ConvTranspose2d(wide, width, 2, 2) for wide, width in steps
            )
        self.up = torch.nn.ModuleList(
            block(width + (width if mode == "transposed" else wide), width) for wide, width in steps
        )
        self.head = torch.nn.Conv2d(widths[0], classes, 1)

    def enlarged(self, x, level, size):
        if self.mode == "nearest":
            return torch.nn.functional.interpolate(x, size)
        if self.mode == "bilinear":
            x = torch.nn.functional.interpolate(x, scale_factor=2, mode="bilinear", align_corners=True)
        else:
            x = self.grow[level](x)
        down, across = size[0] - x.shape[2], size[1] - x.shape[3]
        return torch.nn.functional.pad(x, [across // 2, across - across // 2, down // 2, down - down // 2])

    def forward(self, x):
        skips = [x := self.down[0](x)]
        for layer in self.down[1:]:
            skips.append(x := layer(torch.nn.functional.max_pool2d(x, 2)))
        for level, (layer, skip) in enumerate(zip(self.up, skips[-2::-1], strict=True)):
            x = layer(torch.cat([skip, self.enlarged(x, level, skip.shape[2:])], 1))
        return self.head(x)


def unet(mode):
    """With seeded weights, and the statistics of one batch, so that every level reaches the result."""
    torch.manual_seed(0)
    model = UNet(mode)
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
    with torch.no_grad():
        model.train()(torch.randn(2, 3, 64, 64))
    return model


def dinov2():
    model = transformers.AutoModel.from_pretrained("facebook/dinov2-small")
    model.input_names = ["pixel_values"]
    return first_output_only(model)


if __name__ == "__main__":
    folder, *names = sys.argv[1:]
    for name in names:
        kind, *modes, exporter = name.split("-")
        model, size = (dinov2(), (224, 224)) if kind == "dinov2" else (unet(*modes), (70, 90))
        inputs = {"pixel_values": (torch.randn(2, 3, *size), FREE_AXES)}
        export(model, inputs, Path(folder, f"{name}.onnx"), dynamo=exporter == "dynamo")
