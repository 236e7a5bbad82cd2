"""Real pretrained models through `oarlock prune`: what they score, and how fast they run.

    python benchmarks/pretrained.py distilbert --data DATA    # DATA/sst2/{train,dev}.tsv: text, tab, label
    python benchmarks/pretrained.py distilgpt2 --data DATA    # DATA/wikitext2/{train-small,test}.txt
    python benchmarks/pretrained.py resnet18                  # speed and agreement when dense; random images

It needs the `pretrained` extra, and downloads the model. Everything that it makes stays in `--work`.
"""

import argparse
import functools
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import oarlock
from harness import Contest, describe_machine

HUB_NAMES = {
    "distilbert": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "distilgpt2": "distilbert/distilgpt2",
    "resnet18": "timm/resnet18.a1_in1k",
    "vit": "google/vit-base-patch16-224",
}


def tokenizer(name):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(HUB_NAMES[name])


def inputs_of(ids, mask):
    return {"input_ids": np.asarray(ids, "int64"), "attention_mask": np.asarray(mask, "int64")}


class Sentiment:
    """Correct answers on SST-2's dev set, one unpadded sentence at a time."""

    timed = ((1, 16), (1, 128), (8, 128))

    def __init__(self, data):
        encode = tokenizer("distilbert")
        train, self.dev = (
            [line.rsplit("\t", 1) for line in (data / f"sst2/{split}.tsv").read_text("utf-8").splitlines()]
            for split in ("train", "dev")
        )

        def padded(rows):
            encoded = encode([text for text, _ in rows], padding=True)
            return inputs_of(encoded["input_ids"], encoded["attention_mask"])

        self.calibration, self.held_out = padded(train[:512]), padded(train[512:576])
        self.tests = [padded([row]) for row in self.dev]

    def score(self, model):
        answers = [model(**test).numpy().argmax() for test in self.tests]
        correct = sum(answer == int(label) for answer, (_, label) in zip(answers, self.dev, strict=True))
        return f"{correct} of {len(answers)} correct"


class Perplexity:
    """On the first 16 × 512 tokens of WikiText-2's test set."""

    timed = ((1, 16), (1, 128))

    def __init__(self, data):
        encode = tokenizer("distilgpt2")
        train, test = (
            encode((data / f"wikitext2/{split}.txt").read_text("utf-8"), verbose=False)["input_ids"]
            for split in ("train-small", "test")
        )

        def rows(ids, first, count):
            return inputs_of(
                np.reshape(ids[first * 512 : (first + count) * 512], (count, 512)), np.ones((count, 512))
            )

        self.calibration, self.held_out = rows(train, 0, 32), rows(train, 32, 2)
        self.tests = [rows(test, row, 1) for row in range(16)]

    def score(self, model):
        loss = oarlock.nn.functional.cross_entropy
        losses = [
            loss(model(**test)[0, :-1], oarlock.to_tensor(test["input_ids"][0, 1:])).item()
            for test in self.tests
        ]
        return f"perplexity {np.exp(np.mean(losses)):.1f}"


class Images:
    """No labelled images are at hand, so there is no score."""

    timed = ((1, 3, 224, 224), (8, 3, 224, 224))
    calibration = None

    def __init__(self, data):
        self.tests = [made_up((2, 3, 224, 224))]

    def score(self, model):
        return "no score"


TASKS = {"distilbert": Sentiment, "distilgpt2": Perplexity, "resnet18": Images, "vit": Images}


def made_up(shape):
    random = np.random.default_rng(0)
    if len(shape) == 4:
        return {"pixel_values": random.standard_normal(shape, "float32")}
    return inputs_of(random.integers(1000, 20000, shape), np.ones(shape))


@functools.cache
def loaded(path):
    return (oarlock.onnx.load if path.suffix == ".onnx" else oarlock.jit.load)(path)


@functools.cache
def session(path):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    return onnxruntime.InferenceSession(path, options)


def in_oarlock(path, *shape):
    return functools.partial(loaded(path), **made_up(shape))


def in_onnxruntime(path, *shape):
    feed = made_up(shape)
    return lambda: session(path).run(None, feed)[0]


def pruned(source, target, *options):
    """The whole command's seconds, and its peak memory in GB."""
    start = time.perf_counter()
    with target.with_suffix(".log").open("w") as log:
        command = [sys.executable, "-m", "oarlock", "prune", source, "-o", target, *options]
        process = subprocess.Popen(command, stdout=log, stderr=subprocess.STDOUT)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(target.with_suffix(".log").read_text())
    return time.perf_counter() - start, usage.ru_maxrss / (1e9 if sys.platform == "darwin" else 1e9 / 1024)


def compare_speed(dense, sparse, shapes):
    """Two contests, dense and pruned, since runners must agree. onnxruntime gains nothing from zeros."""
    with_zeros = sparse.with_suffix(".onnx")
    oarlock.onnx.export(oarlock.jit.load(sparse), with_zeros)
    contests = [
        Contest(
            {
                "onnxruntime": functools.partial(in_onnxruntime, peer),
                "oarlock": functools.partial(in_oarlock, own),
            }
        )
        for peer, own in ((dense, dense), (with_zeros, sparse))
    ]
    for shape in shapes:
        before, after = (contest.measure(*shape, rounds=7) for contest in contests)
        print(
            f"{'×'.join(map(str, shape))}: onnxruntime {after['onnxruntime'] * 1e3:.1f} ms; "
            f"oarlock dense {before['oarlock'] * 1e3:.1f} ms "
            f"({before['onnxruntime'] / before['oarlock']:.2f}× onnxruntime), 2:4 "
            f"{after['oarlock'] * 1e3:.1f} ms ({after['onnxruntime'] / after['oarlock']:.2f}×)"
        )
    for contest in contests:
        contest.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", choices=TASKS)
    parser.add_argument("--data", type=Path, default=Path("data"))
    parser.add_argument("--work", type=Path, default=Path("build/pretrained"))
    parser.add_argument("--algorithms", nargs="+", default=["mask_1d", "wanda", "sparsegpt"])
    parser.add_argument("--permute", action="store_true")
    parser.add_argument("--no-speed", action="store_true")
    options = parser.parse_args()
    source, task = options.work / f"{options.model}.onnx", TASKS[options.model](options.data)
    if not source.exists():
        exporter = Path(__file__).with_name("torch_exports.py")
        subprocess.run([sys.executable, exporter, options.model, source], check=True)
    print(describe_machine())

    files = []
    for algorithm in options.algorithms if task.calibration else ["mask_1d"]:
        flags = ["--mask-algo", algorithm, *["--permute"] * options.permute]
        for flag, arrays in (
            ()
            if algorithm.startswith("mask")
            else (("calibration", task.calibration), ("held-out", task.held_out))
        ):
            np.savez(samples := options.work / f"{options.model}-{flag}.npz", **arrays)
            flags += [f"--{flag}", samples]
        files.append(
            target := options.work / f"{options.model}-{algorithm}{'-permuted' * options.permute}.oarlock"
        )
        seconds, gigabytes = pruned(source, target, *flags)
        sizes = f"{target.stat().st_size / 1e6:.0f} of {source.stat().st_size / 1e6:.0f} MB"
        print(
            f"{algorithm}: {task.score(oarlock.jit.load(target))}; {sizes}; pruned in {seconds:.0f} s and "
            f"{gigabytes:.1f} GB",
            flush=True,
        )

    pairs = [(loaded(source)(**test).numpy(), session(source).run(None, test)[0]) for test in task.tests[:4]]
    difference = max(np.abs(own - peer).max() / np.abs(peer).max() for own, peer in pairs)
    print(f"dense: {task.score(loaded(source))}; {difference:.1e} from onnxruntime, relative", flush=True)
    if not options.no_speed:
        compare_speed(source, files[-1], task.timed)


if __name__ == "__main__":
    main()
