"""Pretrained models from the Hugging Face hub, exported to ONNX by torch as a user would export them.

python benchmarks/torch_exports.py distilbert models/distilbert.onnx [--dynamo]
"""

import argparse
import warnings
from pathlib import Path

import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

from models import HUB_NAMES, UNTRAINED

TEXT_AXES = {0: "batch", 1: "sequence"}


def first_output_only(model):
    """The model, returning a tensor where transformers returns a record."""
    forward = model.forward
    model.forward = lambda *inputs: forward(**dict(zip(model.input_names, inputs, strict=True)))[0]
    return model


class Reader(torch.nn.Module):
    """A question answering model, with the scores of an answer's first and last token as two outputs."""

    output_names = ("start_logits", "end_logits")

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, mask):
        return self.model(ids, mask)[:2]


class Decoder(torch.nn.Module):
    """A language model whose past keys and values are inputs, and whose present ones are outputs."""

    def __init__(self, model):
        super().__init__()
        self.model, config = model, model.config
        names = [f"{layer}.{part}" for layer in range(config.num_hidden_layers) for part in ("key", "value")]
        self.output_names = ["logits", *(f"present.{name}" for name in names)]
        past = torch.zeros(2, config.num_key_value_heads, 5, config.head_dim)
        self.inputs = {
            "input_ids": (torch.ones(2, 3).long(), TEXT_AXES),
            "attention_mask": (torch.ones(2, 8).long(), {0: "batch", 1: "total"}),
            "position_ids": (torch.arange(5, 8).repeat(2, 1), TEXT_AXES),
            **{f"past_key_values.{name}": (past.clone(), {0: "batch", 2: "past"}) for name in names},
        }

    def forward(self, ids, mask, positions, *past):
        cache = transformers.DynamicCache(zip(past[::2], past[1::2], strict=True))
        logits = self.model(ids, mask, positions, cache, use_cache=True).logits
        return logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))


class Block(torch.nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = 1 if inputs == outputs else 2
        self.conv1 = torch.nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.conv2 = torch.nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn1, self.bn2 = torch.nn.BatchNorm2d(outputs), torch.nn.BatchNorm2d(outputs)
        shortcut = [torch.nn.Conv2d(inputs, outputs, 1, 2, bias=False), torch.nn.BatchNorm2d(outputs)]
        self.downsample = torch.nn.Sequential(*(shortcut if stride == 2 else []))

    def forward(self, x):
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()


class ResNet18(torch.nn.Module):
    """Laid out as timm's weights are named, since timm itself needs torchvision."""

    def __init__(self):
        super().__init__()
        self.conv1, self.bn1 = torch.nn.Conv2d(3, 64, 7, 2, 3, bias=False), torch.nn.BatchNorm2d(64)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            torch.nn.Sequential(Block(max(width // 2, 64), width), Block(width, width))
            for width in (64, 128, 256, 512)
        )
        self.fc = torch.nn.Linear(512, 1000)

    def forward(self, x):
        x = torch.nn.functional.max_pool2d(self.bn1(self.conv1(x)).relu(), 3, 2, 1)
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(torch.nn.functional.adaptive_avg_pool2d(x, 1).flatten(1))


def untrained(name):
    torch.manual_seed(0)
    if name == "mobilenetv2":
        config = transformers.MobileNetV2Config(num_labels=1001)
    else:
        sizes = {"width_coefficient": 1.0, "depth_coefficient": 1.0, "image_size": 224, "hidden_dim": 1280}
        config = transformers.EfficientNetConfig(num_labels=1000, **sizes)
    model = transformers.AutoModelForImageClassification.from_config(config)
    if name == "efficientnet_b0":
        # The same mean, as timm and torchvision take it. transformers uses a window of 1280 × 1280.
        model.efficientnet.pooler = torch.nn.AdaptiveAvgPool2d(1)
    # With the statistics of one batch, activations neither vanish into denormals nor overflow.
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.reset_parameters()
            layer.momentum = 1.0
    with torch.no_grad():
        model.train()(torch.randn(4, 3, 224, 224))
    return model


def from_hub(name):
    """The model, and an example and the free axes for each input."""
    ids, images = torch.randint(1000, (2, 9)), torch.randn(2, 3, 224, 224)
    mask = (torch.arange(9) < torch.tensor([[9], [6]])).long()
    inputs = {"input_ids": (ids, TEXT_AXES), "attention_mask": (mask, TEXT_AXES)}
    if name == "resnet18":
        model = ResNet18()
        model.load_state_dict(load_file(hf_hub_download(HUB_NAMES[name], "model.safetensors")))
        return model, {"pixel_values": (images, {0: "batch"})}
    if name == "smollm2":
        model = Decoder(transformers.AutoModelForCausalLM.from_pretrained(HUB_NAMES[name], dtype="float32"))
        return model, model.inputs
    if name == "squad":
        return Reader(transformers.AutoModelForQuestionAnswering.from_pretrained(HUB_NAMES[name])), inputs
    if name == "minilm":
        model = transformers.AutoModel.from_pretrained(HUB_NAMES[name])
    elif name == "minilm_float16":
        # The default attention exports with mixed types, which ONNX forbids.
        model = transformers.AutoModel.from_pretrained(
            HUB_NAMES[name], dtype="float16", attn_implementation="eager"
        )
    elif name in UNTRAINED:
        model, inputs = untrained(name), {"pixel_values": (images, {0: "batch"})}
    elif name in ("resnet50", "vit"):
        model = transformers.AutoModelForImageClassification.from_pretrained(HUB_NAMES[name])
        inputs = {"pixel_values": (images, {0: "batch"})}
    elif name == "distilbert":
        model = transformers.AutoModelForSequenceClassification.from_pretrained(HUB_NAMES[name])
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(HUB_NAMES[name], use_cache=False)
    model.input_names = list(inputs)
    return first_output_only(model), inputs


def export(model, inputs, path, dynamo=False, opset=None):
    examples, axes = zip(*inputs.values(), strict=True)
    if dynamo:
        free = {"dynamic_shapes": (axes,) if hasattr(model, "input_names") else axes}
    else:
        free = {"dynamic_axes": dict(zip(inputs, axes, strict=True))}
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model.eval(),
            examples,
            path,
            input_names=list(inputs),
            output_names=list(getattr(model, "output_names", ["logits"])),
            opset_version=opset,
            dynamo=dynamo,
            verbose=False,
            **free,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", choices=[*HUB_NAMES, *UNTRAINED])
    parser.add_argument("path")
    parser.add_argument("--dynamo", action="store_true", help="use torch.export, not TorchScript")
    parser.add_argument("--opset", type=int)
    options = parser.parse_args()
    export(*from_hub(options.model), options.path, options.dynamo, options.opset)
