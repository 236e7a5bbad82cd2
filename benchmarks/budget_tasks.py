"""For budgets.py: the `samples` that the command gets, and a `report` on data that it never sees.

Beside what tasks.py reads, DATA holds `imagenet-sample/labels.tsv` and `xquad/xquad.en.json`.
"""

import csv
import json
import re
import string
from collections import Counter

import numpy as np

import tasks
from serving_probes import stepping

_PROMPTS = (
    "What is the capital of France?",
    "Explain in two sentences why the sky is blue.",
    "Give me a tip for sleeping well.",
)
_REPLY_TOKENS, _LONGEST_ANSWER, _LONGEST_PASSAGE = 48, 30, 384


def _sst2(data, split):
    return [line.rsplit("\t", 1)[0] for line in (data / f"sst2/{split}.tsv").read_text("utf-8").splitlines()]


def _stsb_train(data):
    """The pairs that share no sentence with the dev set."""
    train, dev = (
        list(csv.reader((data / f"stsb/stsb-en-{split}.csv").read_text("utf-8").splitlines()))
        for split in ("train", "dev")
    )
    scored = {text for row in dev for text in row[:2]}
    return [row for row in train if scored.isdisjoint(row[:2])]


class _Reporting:
    def report(self, run, original):
        dense = self.answers(original)
        return f"{self.score(self.answers(run), dense)} (dense: {self.score(dense, dense)})"


class Sentiment(_Reporting, tasks.Sentiment):
    def __init__(self, name, data):
        super().__init__(name, data)
        self.samples = tasks.padded(tasks.tokenizer(name), _sst2(data, "train"))

    def score(self, answers, dense):
        return f"{super().score(answers, dense)}, {np.mean(answers == dense):.2%} unchanged"


class Similarity(_Reporting, tasks.Similarity):
    def __init__(self, name, data):
        super().__init__(name, data)
        encode, reviews = tasks.tokenizer(name), _sst2(data, "dev")
        self.samples = self._samples(encode, _stsb_train(data))
        self._reviews = [
            tasks.padded(encode, reviews[start : start + 16]) for start in range(0, len(reviews), 16)
        ]

    def _samples(self, encode, pairs):
        return tasks.padded(encode, sorted({text for row in pairs for text in row[:2]}))

    def report(self, run, original):
        first, second = (
            np.concatenate([self.answer(np.asarray(one(test)[0]), test) for test in self._reviews])
            for one in (run, original)
        )
        return f"{super().report(run, original)}; mean cosine on SST-2 {(first * second).sum(-1).mean():.4f}"


class LabelledSimilarity(Similarity):
    def _samples(self, encode, pairs):
        labels = np.array([float(row[2]) for row in pairs])
        return tasks.padded(encode, [text for row in pairs for text in row[:2]]) | {"labels": labels}


class Images(_Reporting, tasks.Images):
    """Every other image is scored. They may be training images, so only the difference from dense tells."""

    def __init__(self, name, data):
        folder, self._name = data / "imagenet-sample", name
        rows = [line.split("\t") for line in (folder / "labels.tsv").read_text("utf-8").splitlines()]
        files = [folder / file for file, _ in rows]
        self.samples, self.labels = self._feed(files[::2]), np.array([int(label) for _, label in rows[1::2]])
        self.tests = [self._feed(files[1::2][start : start + 4]) for start in range(0, len(self.labels), 4)]

    def score(self, answers, dense):
        return f"{np.mean(answers == self.labels):.1%} correct, {super().score(answers, dense)}"


class Answers(_Reporting):
    """F1 on the questions about every other article of XQuAD. The command gets those about the others."""

    def __init__(self, name, data):
        self._encode = tasks.tokenizer(name)
        articles = json.loads((data / "xquad/xquad.en.json").read_text("utf-8"))["data"]
        given, self._questions = (
            [
                (one["question"], part["context"], one["answers"][0]["text"])
                for article in half
                for part in article["paragraphs"]
                for one in part["qas"]
            ]
            for half in (articles[::2], articles[1::2])
        )
        self.samples = self._feed(self._encoded(given))

    def _encoded(self, questions):
        asked, passages, _ = map(list, zip(*questions, strict=True))
        options = {
            "max_length": _LONGEST_PASSAGE,
            "truncation": "only_second",
            "return_offsets_mapping": True,
        }
        return self._encode(asked, passages, padding=True, **options)

    @staticmethod
    def _feed(encoded):
        return tasks.inputs_of(encoded["input_ids"], encoded["attention_mask"])

    def answers(self, run):
        return [self._answer(run, question) for question in self._questions]

    def _answer(self, run, question):
        encoded = self._encoded([question])
        inside = np.array(encoded.sequence_ids(0)) == 1
        starts, ends = (np.where(inside, np.asarray(one)[0], -np.inf) for one in run(self._feed(encoded)))
        lengths = np.arange(len(inside)) - np.arange(len(inside))[:, None]
        scores = np.where((lengths >= 0) & (lengths < _LONGEST_ANSWER), starts[:, None] + ends, -np.inf)
        first, last = np.unravel_index(scores.argmax(), scores.shape)
        offsets = encoded["offset_mapping"][0]
        return question[1][offsets[first][0] : offsets[last][1]]

    def score(self, answers, dense):
        scores = [_f1(answer, wanted) for answer, (*_, wanted) in zip(answers, self._questions, strict=True)]
        same = np.mean(np.array(answers) == np.array(dense))
        return f"F1 {100 * np.mean(scores):.2f} on {len(scores)} questions, {same:.1%} of answers unchanged"


def _f1(answer, wanted):
    """SQuAD's: of the words, without case, punctuation and articles."""
    found, expected = (
        Counter(
            re.sub(
                r"\b(a|an|the)\b", " ", text.lower().translate(dict.fromkeys(map(ord, string.punctuation)))
            ).split()
        )
        for text in (answer, wanted)
    )
    return 2 * (found & expected).total() / (found.total() + expected.total() or 1)


class Perplexity(_Reporting, tasks.Perplexity):
    def __init__(self, name, data):
        super().__init__(name, data)
        self.samples = self.everything


class PerplexityWithMoreText(Perplexity):
    """Recovering every block takes more text than the training file has."""

    def __init__(self, name, data):
        super().__init__(name, data)
        self.samples = {key: np.concatenate([one, self.later[key]]) for key, one in self.everything.items()}


class Replies(Perplexity):
    def __init__(self, name, data):
        super().__init__(name, data)
        self._encode = tasks.tokenizer(name)

    def report(self, run, original):
        replies = "".join(f"\n  {prompt} {self._reply(run, prompt)!r}" for prompt in _PROMPTS)
        return f"{super().report(run, original)}{replies}\n"

    def _reply(self, run, prompt):
        chat = [{"role": "user", "content": prompt}]
        ids = self._encode.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)[
            "input_ids"
        ]
        step, ids, tokens = stepping(run), np.array([ids]), []
        while len(tokens) < _REPLY_TOKENS and self._encode.eos_token_id not in tokens:
            ids = np.asarray(step(ids))[:, -1:].argmax(-1)
            tokens.append(ids.item())
        return self._encode.decode(tokens, skip_special_tokens=True)
