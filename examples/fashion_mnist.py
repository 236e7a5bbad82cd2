"""Train a CNN on Fashion-MNIST, prune it to 2:4, fine-tune it, and save it.

The data is Zalando Research's. `--data` is a folder with its four .gz files; Debian's package
dataset-fashion-mnist installs them in the default one.
"""

import argparse
import gzip
import time
from pathlib import Path

import numpy as np

import oarlock as paddle
from oarlock import nn
from oarlock.incubate import asp
from oarlock.static import InputSpec

IMAGES = InputSpec([None, 1, 28, 28])


def read_dataset(folder: Path, split: str) -> paddle.io.Dataset:
    def read(name: str, header_bytes: int) -> np.ndarray:
        content = gzip.decompress((folder / f"{split}-{name}-ubyte.gz").read_bytes())
        return np.frombuffer(content, np.uint8, offset=header_bytes)

    images = read("images-idx3", 16).reshape(-1, 1, 28, 28).astype("float32") / 128 - 0.5
    return paddle.io.TensorDataset([images, read("labels-idx1", 8).astype("int64")])


def build_model() -> nn.Layer:
    return nn.Sequential(
        ("stem", nn.Conv2D(1, 32, 3, padding=1)),
        nn.MaxPool2D(2),
        nn.ReLU(),
        nn.Conv2D(32, 64, 3, padding=1),
        nn.MaxPool2D(2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(64 * 7 * 7, 128),
        nn.ReLU(),
        nn.Dropout(0.25),
        nn.Linear(128, 10),
    )


def train(model: nn.Layer, data: paddle.io.Dataset, epochs: int, rate: float, amp: str | None) -> None:
    loader = paddle.io.DataLoader(data, batch_size=64, shuffle=True)
    schedule = paddle.optimizer.lr.CosineAnnealingDecay(rate, T_max=epochs * len(loader))
    optimizer = asp.decorate(paddle.optimizer.AdamW(schedule, parameters=model.parameters()))
    scaler = paddle.amp.GradScaler(enable=amp == "float16")

    @paddle.jit.to_static(input_spec=[IMAGES, InputSpec([None], "int64")])
    def step(images: paddle.Tensor, labels: paddle.Tensor) -> paddle.Tensor:
        with paddle.amp.auto_cast(enable=amp is not None, dtype=amp or "float16"):
            loss = nn.functional.cross_entropy(model(images), labels)
        scaler.scale(loss).backward()
        scaler.minimize(optimizer)
        optimizer.clear_grad()
        schedule.step()
        return loss

    model.train()
    for epoch in range(1, epochs + 1):
        start = time.perf_counter()
        loss = np.mean([step(images, labels).item() for images, labels in loader])
        print(f"  epoch {epoch}: loss {loss:.3f} in {time.perf_counter() - start:.0f} s", flush=True)


@paddle.no_grad()
def evaluate(model: nn.Layer, data: paddle.io.Dataset) -> float:
    model.eval()
    accuracy = paddle.metric.Accuracy()
    for images, labels in paddle.io.DataLoader(data, batch_size=250):
        accuracy.update(accuracy.compute(model(images), labels))
    return accuracy.accumulate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--output", type=Path, default=Path("fashion-mnist.oarlock"))
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--tuning-epochs", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--amp", choices=["bfloat16", "float16"], help="train in mixed precision")
    parser.add_argument("--mask-algo", default="mask_1d")
    options = parser.parse_args()
    try:
        training, test = (read_dataset(options.data, split) for split in ("train", "t10k"))
    except FileNotFoundError as error:
        parser.error(f"{error.filename} is missing; install dataset-fashion-mnist, or give --data")

    paddle.seed(options.seed)
    model = build_model()
    train(model, training, options.epochs, rate=2e-3, amp=options.amp)
    print(f"dense: {evaluate(model, test):.2%}")

    asp.set_excluded_layers(["stem"])  # one input channel holds no group of four
    asp.prune_model(model, mask_algo=options.mask_algo)
    print(f"pruned to 2:4: {evaluate(model, test):.2%}")

    train(model, training, options.tuning_epochs, rate=1e-3, amp=options.amp)
    paddle.jit.save(model, options.output, [IMAGES])
    print(f"fine-tuned, saved and loaded again: {evaluate(paddle.jit.load(options.output), test):.2%}")


if __name__ == "__main__":
    main()
