"""What each pretrained model is scored on. Calibration never sees the samples that are scored.

DATA/sst2/{train,dev}.tsv                text, tab, label
DATA/stsb/stsb-en-{train,dev}.csv        two sentences and a score
DATA/wikitext2/{train-small,test}.txt
DATA/imagenet-sample/*.JPEG
"""

import csv

import numpy as np

import serving_probes
from harness import BenchmarkError
from models import HUB_NAMES, inputs_of


def tokenizer(name):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(HUB_NAMES[name])


def padded(encode, texts):
    encoded = encode(list(texts), padding=True)
    return inputs_of(encoded["input_ids"], encoded["attention_mask"])


class Task:
    """Has `calibration`, `held_out` and `tests`, which are feeds. `limit` is for a quick trial."""

    def answers(self, run):
        """`run` takes a feed, and gives a list of outputs."""
        return np.concatenate([self.answer(np.asarray(run(test)[0]), test) for test in self.tests])

    def answer(self, logits, test):
        return logits.argmax(-1)


class Sentiment(Task):
    """Correct answers on SST-2's dev set, one unpadded sentence at a time."""

    def __init__(self, name, data, limit=None):
        encode = tokenizer(name)
        train, dev = (
            [line.rsplit("\t", 1) for line in (data / f"sst2/{split}.tsv").read_text("utf-8").splitlines()]
            for split in ("train", "dev")
        )
        texts = [text for text, _ in train]
        self.calibration, self.held_out = (
            padded(encode, texts[:512][:limit]),
            padded(encode, texts[512:576]),
        )
        self.tests = [padded(encode, [text]) for text, _ in dev[:limit]]
        self.labels = np.array([int(label) for _, label in dev[:limit]])

    def score(self, answers, dense):
        return f"{(answers == self.labels).sum()} of {len(answers)} correct"


class Similarity(Task):
    """STS-B's dev set, by the cosine of embeddings that are mean-pooled under the mask."""

    def __init__(self, name, data, limit=None):
        encode = tokenizer(name)
        train, dev = (
            list(csv.reader((data / f"stsb/stsb-en-{split}.csv").read_text("utf-8").splitlines()))
            for split in ("train", "dev")
        )
        scored = {text for row in dev for text in row[:2]}
        # Shuffled, since the file is sorted by genre.
        texts = np.random.default_rng(0).permutation(
            sorted({text for row in train for text in row[:2]} - scored)
        )
        self.calibration = padded(encode, texts[:512][:limit].tolist())
        self.held_out = padded(encode, texts[512:576].tolist())
        texts = [text for row in dev[:limit] for text in row[:2]]
        self.tests = [padded(encode, texts[start : start + 16]) for start in range(0, len(texts), 16)]
        self.labels = [float(row[2]) for row in dev[:limit]]

    def answer(self, states, test):
        sums = (states * test["attention_mask"][..., None]).sum(1)
        return sums / np.linalg.norm(sums, axis=-1, keepdims=True)

    def score(self, answers, dense):
        from scipy.stats import spearmanr

        spearman = spearmanr((answers[::2] * answers[1::2]).sum(-1), self.labels).statistic
        return f"mean cosine to dense {(answers * dense).sum(-1).mean():.4f}, Spearman {100 * spearman:.2f}"


class Perplexity(Task):
    """On the first 16 × 512 tokens of WikiText-2's test set."""

    def __init__(self, name, data, limit=None):
        encode = tokenizer(name)
        train, test = (
            encode((data / f"wikitext2/{split}.txt").read_text("utf-8"), verbose=False)["input_ids"]
            for split in ("train-small", "test")
        )

        def rows(ids, first, count):
            ids = np.reshape(ids[first * 512 : (first + count) * 512], (count, 512))
            feed = inputs_of(ids, np.ones(ids.shape))
            if name == "smollm2":
                feed["position_ids"] = np.tile(np.arange(512), (len(ids), 1))
                feed |= serving_probes.empty_cache(len(ids))
            return feed

        self.calibration, self.held_out = rows(train, 0, min(limit or 32, 32)), rows(train, 32, 2)
        self.everything = rows(train, 0, len(train) // 512)
        # Other articles than the scored ones, which end long before.
        self.later = rows(test, 64, len(test) // 512 - 64)
        self.tests = [rows(test, row, 1) for row in range(16)[:limit]]

    def answer(self, logits, test):
        """Each token's loss."""
        logits = logits[0, :-1] - logits[0, :-1].max(-1, keepdims=True)
        return np.log(np.exp(logits).sum(-1)) - logits[np.arange(len(logits)), test["input_ids"][0, 1:]]

    def score(self, answers, dense):
        return f"perplexity {np.exp(answers.mean()):.2f} ({np.exp(answers.mean() - dense.mean()):.3f}× dense)"


class Images(Task):
    """The top choices that are the dense model's. The images may be ones it was trained on."""

    def __init__(self, name, data, limit=None):
        if not (files := sorted((data / "imagenet-sample").glob("*.JPEG"))):
            raise BenchmarkError(f"{data / 'imagenet-sample'} holds no .JPEG files")
        # The files are sorted by class, so every sixth covers them all.
        samples, scored = files[::6], [file for index, file in enumerate(files) if index % 6][:limit]
        self._name = name
        self.calibration, self.held_out = self._feed(samples[16:][:limit]), self._feed(samples[:16])
        self.tests = [self._feed(scored[start : start + 4]) for start in range(0, len(scored), 4)]

    def _feed(self, files):
        return {"pixel_values": np.stack([self._pixels(file) for file in files])}

    def _pixels(self, file):
        """As each model's preprocessor has it: ViT squeezes the image, and ResNet crops its centre."""
        from PIL import Image, ImageOps

        with Image.open(file) as opened:
            image = opened.convert("RGB")
        if self._name == "vit":
            image, mean, deviation = image.resize((224, 224), Image.Resampling.BILINEAR), 0.5, 0.5
        else:
            image = ImageOps.crop(ImageOps.fit(image, (256, 256), Image.Resampling.BICUBIC), 16)
            mean, deviation = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
        return ((np.asarray(image) / 255 - mean) / deviation).astype("float32").transpose(2, 0, 1)

    def score(self, answers, dense):
        same = answers == dense
        return f"top choice unchanged on {same.sum()} of {len(same)} ({same.mean():.1%})"


TASKS = {
    "distilbert": Sentiment,
    "minilm": Similarity,
    "distilgpt2": Perplexity,
    "smollm2": Perplexity,
    "resnet18": Images,
    "resnet50": Images,
    "vit": Images,
}
