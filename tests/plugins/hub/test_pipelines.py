"""`oarlock.pipeline`, on models whose answers are known."""

import copy
import io
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import oarlock
from helpers import mlp
from hub_helpers import EMBEDDINGS, VOCABULARY, image_model, saved, sentences, text_model
from oarlock_hub._texts import Tokens, by_length
from runner_helpers import finished

approx = pytest.approx


def by_hand(text, most=None):
    return EMBEDDINGS[[VOCABULARY[one] for one in ["[CLS]", *text.split()[:most], "[SEP]"]]].sum(0)


@pytest.mark.parametrize("pad_id", [0, None])
def test_embeddings_come_in_the_order_of_their_texts(pad_id, engine):
    embed, texts = oarlock.pipeline(saved(text_model("embeddings", pad_id=pad_id))), [*sentences(300), ""]
    wanted = np.array([by_hand(one) for one in texts])
    for given in (texts, iter(texts), np.array(texts), tuple(texts)):
        assert embed(given) == approx(wanted, abs=1e-5)
    assert embed(texts, batch_size=7, normalize_embeddings=True) == approx(
        wanted / np.linalg.norm(wanted, axis=1, keepdims=True), abs=1e-5
    )
    assert (embed(texts[0]).shape, embed([]).shape, embed(texts).dtype) == ((16,), (0, 16), "float32")
    assert (embed.task, embed.source, embed.revision) == ("embeddings", "tiny", "abc")


def test_long_texts_are_cut_on_the_side_that_the_original_cuts():
    text = "good " * 3 + "bad " * 5000
    assert oarlock.pipeline(text_model("embeddings", 5))(text) == approx(by_hand(text, 3), abs=1e-5)
    from_left = oarlock.pipeline(text_model("embeddings", 5, truncation_side="left"))
    assert from_left(text) == approx(by_hand("bad bad bad"), abs=1e-5)


def test_prompts():
    embed = oarlock.pipeline(
        text_model("embeddings", prompts={"q": "where ", "d": "in "}, default_prompt="d")
    )
    assert embed("york") == approx(by_hand("in york"), abs=1e-5)
    assert embed("york", prompt_name="q") == approx(by_hand("where york"), abs=1e-5)
    assert embed("york", prompt="") == approx(by_hand("york"), abs=1e-5)
    with pytest.raises(ValueError, match="no prompt 'x'"):
        embed("york", prompt_name="x")


def test_batches_hold_every_row_once_with_little_padding():
    lengths = np.random.default_rng(0).geometric(0.03, 2000)
    batches = list(by_length([Tokens([0] * one, []) for one in lengths], True, None))
    assert sorted(at for batch in batches for at in batch) == list(range(2000))
    assert sum(len(batch) * lengths[batch].max() for batch in batches) < 1.05 * lengths.sum()
    assert len(batches) < 200


def test_many_threads_share_a_pipeline():
    embed = oarlock.pipeline(saved(oarlock.compress(text_model("embeddings"), recipe="int8")))
    jobs = [sentences(1 + seed % 40, seed) for seed in range(200)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(embed, jobs))
    assert all(np.array_equal(one, embed(texts)) for one, texts in zip(results, jobs, strict=True))


def test_text_classification_has_the_shapes_of_transformers():
    classify = oarlock.pipeline(text_model("text-classification"))
    good, other = (
        {"label": name, "score": approx(1 / (1 + np.exp(x)))}
        for name, x in (("POSITIVE", -2), ("NEGATIVE", 2))
    )
    assert classify("good good") == [good]
    assert classify(["good good"] * 2) == [good, good]
    assert classify("good good", top_k=None) == [good, other]
    assert classify(["good good"], top_k=1) == [[good]]
    assert classify({"text": "good", "text_pair": "good"}) == good
    assert classify([("good", "good")]) == [good]
    assert classify("bad bad bad", function_to_apply="none") == [{"label": "NEGATIVE", "score": 3}]


def test_reranking():
    rerank = oarlock.pipeline(text_model("reranking"))
    assert [one["score"] for one in rerank([("film", "film"), ("film", "york york")])] == [2, -1]
    assert rerank(("film", "a film")) == {"label": "LABEL_0", "score": 2}
    assert rerank.rank("a", ["york", "film", "the"], top_k=2) == [
        {"corpus_id": 1, "score": 1},
        {"corpus_id": 2, "score": 0},
    ]


def test_entities():
    tag, text = oarlock.pipeline(text_model("token-classification")), "Ada Lovelace went to New York"
    assert [(one["entity"], one["word"], one["index"], one["start"]) for one in tag(text)[1:4]] == [
        ("I-PER", "love", 2, 4),
        ("I-PER", "##lace", 3, 8),
        ("B-LOC", "new", 6, 21),
    ]
    for strategy in ("simple", "first", "average", "max"):
        (found,) = tag([text], aggregation_strategy=strategy)
        assert [(one["entity_group"], one["word"], text[one["start"] : one["end"]]) for one in found] == [
            ("PER", "ada lovelace", "Ada Lovelace"),
            ("LOC", "new york", "New York"),
        ]
    assert (tag(""), len(tag("the film", ignore_labels=[]))) == ([], 2)


def test_a_stride_tags_all_of_a_long_text():
    tag = oarlock.pipeline(text_model("token-classification"), aggregation_strategy="simple")
    text = "the film went to new york . " * 20
    assert len(tag(text)) == 2
    assert [text[one["start"] : one["end"]] for one in tag(text, stride=4)] == ["new york"] * 20


def test_an_answer_is_found_far_into_a_long_context():
    answer, context = oarlock.pipeline(text_model("question-answering")), "the film . " * 50 + "to New York ."
    found = answer(question="where new york ?", context=context, doc_stride=3)
    assert (found["answer"], found["start"], found["end"]) == ("New York", 553, 561)
    assert answer([{"question": "where new york ?", "context": context}], doc_stride=3) == [found]
    assert [one["answer"] for one in answer(question=["a", "a"], context="a Lovelace")] == ["Lovelace"] * 2
    assert answer("a", "a Lovelace", align_to_words=False)["answer"] == "Love"
    assert len(answer("a", "to new york .", top_k=3)) == 3
    assert answer("a", "")["answer"] == ""
    with pytest.raises(ValueError, match="shorten any question"):
        answer("where " * 14, context)


def test_images_in_every_form():
    classify, blue = oarlock.pipeline(saved(image_model())), Image.new("RGB", (31, 17), (0, 51, 255))
    blue.save("blue.png")
    logits = np.exp([2, -1.2, -2])
    wanted = [
        {"label": name, "score": approx(score, abs=1e-6)}
        for name, score in zip(["blue", "green", "red, crimson"], logits / logits.sum(), strict=True)
    ]
    forms = [
        blue,
        "blue.png",
        Path("blue.png"),
        Path("blue.png").read_bytes(),
        np.asarray(blue),
        blue.convert("RGBA"),
    ]
    assert [classify(one) for one in forms] == [wanted] * 6
    assert classify(forms * 3, top_k=1) == [wanted[:1]] * 18


def test_images_are_turned_as_their_exif_says_and_sixteen_bits_are_scaled():
    classify = oarlock.pipeline(image_model(), function_to_apply="none")
    grey = np.random.default_rng(0).integers(0, 256, (11, 23), np.uint8)
    upright, exif = Image.fromarray(grey), Image.Exif()
    exif[0x0112] = 6
    upright.rotate(90, expand=True).save(turned := io.BytesIO(), "PNG", exif=exif)
    Image.fromarray(grey.astype(np.uint16) * 257).save(deep := io.BytesIO(), "PNG")
    assert classify(turned.getvalue()) == classify(upright) == classify(deep.getvalue())


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (
            lambda: oarlock.pipeline(text_model("embeddings"))(["a", None]),
            TypeError,
            "must be a string, not None",
        ),
        (lambda: oarlock.pipeline(text_model("embeddings"))("a\ud800"), ValueError, "not valid Unicode"),
        (lambda: oarlock.pipeline(text_model("embeddings"), top_k=1), ValueError, "no option 'top_k'"),
        (lambda: oarlock.pipeline(text_model("reranking"))("a", top_k=0), ValueError, "from 1 on"),
        (lambda: oarlock.pipeline(text_model("question-answering"))("a"), TypeError, "and a context"),
        (lambda: oarlock.pipeline(image_model())("absent.png"), FileNotFoundError, "no image absent.png"),
        (lambda: oarlock.pipeline(image_model())(b"text"), ValueError, "cannot be read as an image"),
        (lambda: oarlock.pipeline(image_model())(np.zeros((8, 8, 3))), TypeError, "uint8 array"),
        (lambda: oarlock.pipeline("absent.oarlock"), FileNotFoundError, "does not exist"),
    ],
)
def test_bad_input(call, kind, message):
    with pytest.raises(kind, match=message):
        call()


def test_a_model_without_serving_data_or_with_newer_data():
    oarlock.jit.save(mlp(4, 4), "plain", [oarlock.static.InputSpec([None, 4])])
    with pytest.raises(ValueError, match="no tokenizer"):
        oarlock.pipeline("plain")
    (model := text_model("embeddings")).metadata["serving"]["version"] = 2
    with pytest.raises(ValueError, match="upgrade oarlock"):
        oarlock.pipeline(model)


def test_serving_data_survives_every_change_of_form():
    model = text_model("embeddings")
    oarlock.onnx.export(model, "model")
    forms = [
        oarlock.onnx.load("model"),
        oarlock.jit.load(saved(model)),
        oarlock.compress("model.onnx", recipe="int8"),
        copy.deepcopy(model),
    ]
    assert [one.metadata for one in forms] == [model.metadata] * 4


def test_a_stored_file_with_serving_data_still_answers():
    classify = oarlock.pipeline(Path(__file__).parents[2] / "data" / "serving-1.oarlock")
    assert classify("A very good film") == [{"label": "POSITIVE", "score": approx(1 / (1 + np.exp(-1)))}]


def test_serving_imports_neither_torch_nor_transformers():
    script = (
        "import sys, oarlock; oarlock.pipeline('model.oarlock')('good');"
        "print({'torch', 'transformers', 'huggingface_hub', 'onnx', 'PIL'} & set(sys.modules))"
    )
    saved(text_model("embeddings"))
    assert finished([sys.executable, "-c", script]).stdout == "set()\n"
