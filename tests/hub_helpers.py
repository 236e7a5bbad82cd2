"""Small models with serving data, whose answers can be worked out by hand, and a way to call commands."""

import json

import numpy as np
from click.testing import CliRunner
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

import oarlock
from oarlock import nn
from oarlock._cli import main
from oarlock.extension import translate
from oarlock.static import InputSpec
from oarlock_hub._serving import ImageSettings, Serving, TextSettings

WORDS = "the a film was good bad very ada love ##lace went to new york where in 1843 . , ? é".split()  # noqa: SIM905
VOCABULARY = {word: at for at, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS])}
TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
COLOURS = ["red, crimson", "green", "blue"]


def tokenizer():
    made = Tokenizer(models.WordPiece(VOCABULARY, unk_token="[UNK]"))
    made.normalizer = normalizers.Lowercase()
    made.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    made.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    made.decoder = decoders.WordPiece()
    return made


def table(width, **rows):
    values = np.zeros((len(VOCABULARY), width), "float32")
    for word, row in rows.items():
        values[VOCABULARY[word]] = row
    return values


class _Bag(nn.Layer):
    def __init__(self, values, finish):
        super().__init__()
        self.words, self.mix, self._finish = (
            nn.Embedding(*values.shape),
            nn.Linear(*values.shape[1:] * 2),
            finish,
        )
        self.words.weight.set_value(values)
        self.mix.weight.set_value(np.eye(values.shape[1], dtype="float32"))

    def forward(self, ids, mask):
        return self._finish(self.mix(self.words(ids)) * mask.astype("float32").unsqueeze(-1))


EMBEDDINGS = np.random.default_rng(0).standard_normal((len(VOCABULARY), 16)).astype("float32")
_TAGGED = np.eye(5)[[1, 2, 2, 3, 4]] * [[9], [8], [7], [6], [5]]
_TASKS = {
    "embeddings": (EMBEDDINGS, [], lambda states: states.sum(1)),
    "text-classification": (
        table(2, bad=[1, 0], good=[0, 1]),
        ["NEGATIVE", "POSITIVE"],
        lambda one: one.sum(1),
    ),
    "reranking": (table(1, film=1, york=-1), ["LABEL_0"], lambda states: states.sum(1)),
    "token-classification": (
        table(5, **dict(zip(["ada", "love", "##lace", "new", "york"], _TAGGED, strict=True))),
        TAGS,
        lambda states: states,
    ),
    "question-answering": (
        table(2, new=[9, 0], york=[0, 9], love=[6, 6]),
        [],
        lambda states: states.unbind(-1),
    ),
}


def text_model(task, max_length=16, **settings):
    values, labels, finish = _TASKS[task]
    specs = [InputSpec(["batch", "length"], "int64", name) for name in ("input_ids", "attention_mask")]
    model = translate(_Bag(values, finish), specs)
    model.output_names[0] = "embedding" if task == "embeddings" else "logits"
    settings = {"pad_id": 0, "unknown_id": 1} | settings
    text = TextSettings(tokenizer=tokenizer().to_str(), max_length=max_length, **settings)
    activation = "softmax" if len(labels) > 1 else "none"
    Serving(
        task=task, source="tiny", revision="abc", labels=labels, activation=activation, text=text
    ).store_in(model)
    return model


def image_model():
    """Its logits are the means of the channels."""
    layer = nn.Sequential(nn.AdaptiveAvgPool2D(1), nn.Flatten(), nn.Linear(3, 3))
    layer[2].weight.set_value(np.eye(3, dtype="float32"))
    model = translate(layer, [InputSpec([None, 3, 8, 8], name="pixel_values")])
    model.output_names = ["logits"]
    image = ImageSettings(
        resize=[10], resample=2, size=[8, 8], rescale=1 / 255, mean=[0.5] * 3, std=[0.25] * 3
    )
    Serving(
        task="image-classification", source="tiny", labels=COLOURS, activation="softmax", image=image
    ).store_in(model)
    return model


def saved(model, name="model.oarlock"):
    oarlock.jit.save(model, name)
    return name


def sentences(count, seed=0):
    random, words = np.random.default_rng(seed), [one for one in WORDS if one.isalpha()]
    return [" ".join(random.choice(words, random.integers(4, 12))) for _ in range(count)]


def command(line, status=0):
    result = CliRunner().invoke(main, line.split(), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def predicted(line, status=0):
    return [json.loads(one) for one in command(f"predict {line}", status).stdout.splitlines()]
