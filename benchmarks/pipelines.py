"""`oarlock.pipeline` beside transformers and sentence-transformers: the same answers, and embedding speed.

    python benchmarks/pipelines.py agreement speed --data DATA --peer-python build/optimum/bin/python

`make bench-pipelines` sets the peers up. tasks.py says what DATA holds. No model is calibrated on a sample
that it is then compared on. What it makes stays in `--work`, and is used again.
"""

import argparse
import csv
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
from scipy.stats import spearmanr

import oarlock
import pipeline_peers
from machine import describe_machine

MODELS = {
    "embeddings": "sentence-transformers/all-MiniLM-L6-v2",
    "reranking": "cross-encoder/ms-marco-MiniLM-L6-v2",
    "text-classification": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "token-classification": "dslim/bert-base-NER",
    "question-answering": "distilbert/distilbert-base-cased-distilled-squad",
    "image-classification": "microsoft/resnet-50",
}
OPTIONS = {"token-classification": {"aggregation_strategy": "simple"}}


def similarity_rows(data, split):
    with (data / f"stsb/stsb-en-{split}.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file))


def samples_of(task, data):
    """To calibrate on, and to compare on."""
    if task == "image-classification":
        images = sorted(map(str, (data / "imagenet-sample").glob("*.JPEG")))
        return images[::10], images[1::3]
    if task == "text-classification":
        files = (data / f"sst2/{split}.tsv" for split in ("train", "dev"))
        train, dev = ([line.split("\t")[0] for line in one.read_text().splitlines()] for one in files)
        return train[::20], dev
    if task in ("reranking", "question-answering"):
        articles = json.loads((data / "xquad/xquad.en.json").read_text())["data"]
        paragraphs = [one for article in articles for one in article["paragraphs"]]
        # A reranker also gets each question with the paragraph before its own.
        pairs = [
            (paragraph["qas"][0]["question"], paragraphs[at - back]["context"])
            for at, paragraph in enumerate(paragraphs)
            for back in range(1 + (task == "reranking"))
        ]
        return pairs[:40], pairs[40:]
    train, dev = ([row[0] for row in similarity_rows(data, split)] for split in ("train", "dev"))
    return train[::15], dev[-500:] if task == "token-classification" else dev


def compared(task, ours, theirs):
    if task == "embeddings":
        cosines = (ours * np.array(theirs)).sum(1)
        return f"mean cosine {cosines.mean():.4f}, least {cosines.min():.4f}"
    if task == "token-classification":
        mine, wanted = (
            {
                (at, one["entity_group"], one["start"], one["end"], one["word"])
                for at, own in enumerate(side)
                for one in own
            }
            for side in (ours, theirs)
        )
        return f"{len(mine & wanted)} of {len(wanted)} entities the same, and {len(mine - wanted)} others"
    pairs = [
        [one[0] if isinstance(one, list) else one for one in pair] for pair in zip(ours, theirs, strict=True)
    ]
    scores = np.array([[one["score"] for one in pair] for pair in pairs])
    gaps = f"scores differ by {np.abs(np.diff(scores)).mean():.4f} on average"
    if task == "reranking":
        return f"Spearman {spearmanr(scores).statistic:.4f}; {gaps}"
    same = sum(all(mine[key] == wanted[key] for key in wanted if key != "score") for mine, wanted in pairs)
    return f"{same} of {len(pairs)} the same; {gaps}"


def in_process(python, work, function, *arguments):
    (file := work / "exchange.json").write_text(json.dumps([function, arguments]))
    ended = subprocess.run(
        [python, pipeline_peers.__file__, file], capture_output=True, text=True, check=False
    )
    if ended.returncode:
        raise SystemExit(ended.stderr[-2000:])
    return json.loads(file.read_text())


def compressed(task, options, **settings):
    file = options.work / f"{task}-{settings.get('recipe', 'searched')}.oarlock"
    if not file.exists():
        samples = samples_of(task, options.data)[0]
        if not settings:
            samples = list(
                dict.fromkeys(one for row in similarity_rows(options.data, "train") for one in row[:2])
            )
            unseen = {one for row in similarity_rows(options.data, "dev") for one in row[:2]}
            samples = [one for one in samples if one not in unseen]
        oarlock.jit.save(oarlock.compress(MODELS[task], samples, **settings), file)
    return str(file)


def agreement(options):
    print("| Task | Model | In float32 | With `--recipe int8` |\n|---|---|---|---|")
    for task in options.task or MODELS:
        inputs, own = samples_of(task, options.data)[1], OPTIONS.get(task, {})
        if task == "question-answering":
            inputs = [{"question": question, "context": context} for question, context in inputs]
        theirs = in_process(options.peer_python, options.work, "answers", task, MODELS[task], inputs, own)
        models = MODELS[task], compressed(task, options, recipe="int8")
        cells = [compared(task, oarlock.pipeline(one)(inputs, **own), theirs) for one in models]
        print(f"| {task} | {MODELS[task]} | {' | '.join(cells)} |", flush=True)


def speed(options):
    rows, name = similarity_rows(options.data, "dev"), MODELS["embeddings"]
    texts, calibration = [one for row in rows for one in row[:2]], samples_of("embeddings", options.data)[0]
    runners = dict.fromkeys(pipeline_peers.BACKENDS, (options.peer_python, name))
    runners["oarlock int8"] = sys.executable, compressed("embeddings", options, recipe="int8")
    runners["oarlock, by default"] = sys.executable, compressed("embeddings", options)
    print(
        "| Runner | Sentences a second | Batch size | Against the fastest peer | Spearman |\n|---|"
        + "--:|" * 4
    )
    found = {}
    for runner, (python, model) in runners.items():
        arguments = runner, model, str(options.work), calibration, texts, options.rounds
        seconds, vectors = in_process(python, options.work, "timed", *arguments)
        cosines = np.reshape(vectors, (len(rows), 2, -1)).prod(1).sum(1)
        size = min(seconds, key=seconds.get)
        found[runner] = seconds[size], size, spearmanr(cosines, [float(row[2]) for row in rows]).statistic
    fastest = min(found[one][0] for one in pipeline_peers.BACKENDS)
    for runner, (seconds, size, score) in found.items():
        cells = (
            f"{len(texts) / seconds:,.0f}",
            size.lstrip("0"),
            f"{fastest / seconds:.2f}×",
            f"{100 * score:.2f}",
        )
        print(f"| {runner} | {' | '.join(cells)} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=["agreement", "speed"])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--peer-python", required=True)
    parser.add_argument("--task", action="append", choices=MODELS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--work", type=Path, default=Path("build/pipelines"))
    given = parser.parse_args()
    given.work.mkdir(parents=True, exist_ok=True)
    print(describe_machine(), "\n")
    for part in given.parts:
        {"agreement": agreement, "speed": speed}[part](given)
