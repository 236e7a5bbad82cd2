"""Real pretrained models through `oarlock prune`: what they score, and how fast they run.

    python benchmarks/pretrained.py distilbert --data DATA    # DATA/sst2/{train,dev}.tsv: text, tab, label
    python benchmarks/pretrained.py distilgpt2 --data DATA    # DATA/wikitext2/{train-small,test}.txt
    python benchmarks/pretrained.py resnet18                  # speed and agreement when dense; random images

It needs the `pretrained` extra, and downloads the model. Everything that it makes stays in `--work`.
"""

import argparse
import sys
from pathlib import Path

import numpy as np

import oarlock
from harness import BenchmarkError, Contest
from inference import DENSE, IMAGE_SHAPES, PEER, SPARSE, TEXT_SHAPES, entrants
from machine import describe_machine
from models import HUB_NAMES, exported, inputs_of, loaded, made_up, prune, session


def tokenizer(name):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(HUB_NAMES[name])


class Sentiment:
    """Correct answers on SST-2's dev set, one unpadded sentence at a time."""

    timed = TEXT_SHAPES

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

    timed = IMAGE_SHAPES
    calibration = None

    def __init__(self, data):
        self.tests = [made_up((2, 3, 224, 224))]

    def score(self, model):
        return "no score"


TASKS = {"distilbert": Sentiment, "distilgpt2": Perplexity, "resnet18": Images, "vit": Images}


def compare_speed(dense, sparse, shapes):
    with Contest(entrants(dense, sparse)) as contest:
        for shape in shapes:
            seconds = contest.measure(*shape, rounds=7)
            own = [
                f"{name} {seconds[name] * 1e3:.1f} ms ({seconds[PEER] / seconds[name]:.2f}×)"
                for name in (DENSE, SPARSE)
            ]
            print(f"{'×'.join(map(str, shape))}: {PEER} {seconds[PEER] * 1e3:.1f} ms; {', '.join(own)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", choices=TASKS)
    parser.add_argument("--data", type=Path, default=Path("data"))
    parser.add_argument("--work", type=Path, default=Path("build/pretrained"))
    parser.add_argument("--algorithms", nargs="+", default=["mask_1d", "wanda", "sparsegpt"])
    parser.add_argument("--permute", action="store_true")
    parser.add_argument("--no-speed", action="store_true")
    options = parser.parse_args()
    task, source = TASKS[options.model](options.data), exported(options.model, options.work)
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
        seconds, gigabytes = prune(source, target, *flags)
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
    try:
        main()
    except BenchmarkError as error:
        sys.exit(str(error))
