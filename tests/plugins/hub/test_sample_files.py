"""Texts and images in files: for `oarlock predict`, and as the samples of `compress`, `prune` and `bench`."""

import csv
import io
import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import oarlock
from helpers import mlp
from hub_helpers import command, image_model, predicted, saved, sentences, text_model
from oarlock_hub._reading.files import read_records
from oarlock_hub._serving import Serving
from oarlock_hub.samples import Columns, prepared_samples

ROWS = [("good, very good", "1"), ('"bad" was the film; é', "0"), ("a\ngood film", "1"), ("bad", "0")]


def written(rows, **dialect):
    csv.writer(file := io.StringIO(), **dialect).writerows(rows)
    return file.getvalue()


TABLE = written([("text", "label"), *ROWS])


def read(name, content, *columns, task="text-classification"):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    records = read_records(Path(name), Serving.of(text_model(task)), Columns(*columns), len(columns) != 1)
    return [(*one.inputs, one.label) for one in records]


@pytest.mark.parametrize(
    ("name", "content", "columns"),
    [
        ("a.csv", TABLE, ()),
        ("a.CSV", "\ufeff" + TABLE.replace("\r\n", "\n") + "\n\n,\n", ()),
        ("a.csv", TABLE.replace("\r\n", "\r"), ()),
        ("a.csv", written([(" Text ", "LABEL"), *ROWS], delimiter=";"), ()),
        ("a.csv", "sep=|\n" + written([("text", "label"), *ROWS], delimiter="|"), ()),
        ("a.csv", "Reviews, as exported\n\n" + TABLE, ()),
        ("a.csv", written([("text", "label"), *ROWS[:2], ("text", "label"), *ROWS[2:]]), ()),
        (
            "a.csv",
            written([("", "y", "x", ""), *((0, b, a, "") for a, b in ROWS)], quoting=csv.QUOTE_ALL),
            ("x", "y"),
        ),
        ("a.csv", written(ROWS), (1, 2)),
        ("a.tsv", written([("sentence", "label"), *ROWS], delimiter="\t"), ()),
        ("a.txt", written(ROWS, delimiter="\t"), (1, 2)),
        ("a.jsonl", "\r\n\n".join(json.dumps({"label": b, "text": a}) for a, b in ROWS), ()),
        ("a.jsonl", "\n".join(map(json.dumps, ROWS)), (1, 2)),
    ],
)
def test_a_table_reads_the_same_however_it_is_saved(name, content, columns):
    assert read(name, content, *columns) == ROWS


@pytest.mark.parametrize("second", ["good", 'good"'])
def test_quotation_marks_in_a_data_set_are_text(second):
    rows = [('"the film', "1"), (second, "0"), ("bad", "1")]
    assert read("a.tsv", "".join(f"{a}\t{b}\n" for a, b in rows), 1, 2) == rows


def test_pairs_and_long_texts():
    assert read("a.csv", "sentence2,sentence1,score\nb,a,2.5\n") == [("a", "b", "2.5")]
    assert read("a.csv", f"q,c\na,{'b' * 200_000}\n", ["q", "c"]) == [("a", "b" * 200_000, None)]
    assert read("a.csv", "query,text\nNO_QUERY,good\n", ()) == [("good", None)]
    assert read("a.csv", "query,text\nfilm,good\n", (), task="reranking") == [("film", "good", None)]
    assert read("a.csv", "text\na; b\nc; d\n", ()) == [("a; b", None), ("c; d", None)]


@pytest.mark.parametrize(
    ("name", "content", "columns", "message"),
    [
        ("a.csv", TABLE.encode("cp1252"), (), "line 3, is not UTF-8"),
        ("a.txt", "good\n".encode("utf-16-le"), ((),), "line 1, is not UTF-8"),
        ("a.csv", "text,label\ngood, very good,1\n", (), "line 2, has 3 cells where line 1 has 2"),
        ("a.csv", 'text,label\n"good,1\nbad,0\n', (), "line 2, is not valid CSV"),
        (
            "a.csv",
            "review,stars\ngood,1\n",
            (),
            r"starts with \['review', 'stars'\]. Name them with --text-column",
        ),
        ("a.csv", "text,text,label\na,b,1\n", (), "2 columns called 'text'"),
        ("a.csv", TABLE, (1, 2), "starts with the header"),
        ("a.csv", written(ROWS), (1, 3), "has the columns 1 to 2"),
        ("a.txt", "good\t1\nbad\t0\n", ((),), "looks like a table"),
        ("a.jsonl", '{"text": "a"}\n{"text": null}', ((),), "line 2, needs a string as 'text'"),
        ("a.json", '[\n{"text": "a"}]', ((),), "one whole object on each line"),
        ("a.json", '[{"text": "a"}]', ((),), "a list of objects"),
        ("a.xlsx", b"PK", (), "save it as .txt, .csv"),
    ],
)
def test_what_is_unclear_is_refused_with_its_cause(name, content, columns, message):
    with pytest.raises(ValueError, match=message):
        read(name, content, *columns)


def test_labels_by_name_or_by_index():
    def labels(*cells):
        Path("a.csv").write_text(written([("text", "label"), *(("good", one) for one in cells)]))
        return prepared_samples(text_model("text-classification"), Path("a.csv"), Columns(), "y")[
            "y"
        ].tolist()

    assert labels("positive", "NEGATIVE") == labels("1.0", "0") == [1, 0]
    with pytest.raises(ValueError, match="line 3 has the label 'neutral', which is not one"):
        labels("positive", "neutral")
    with pytest.raises(ValueError, match="line 3 has the label 'n/a'"):
        labels("1", "n/a")
    with pytest.raises(ValueError, match="line 3 has the label 2, but the classes are 0 to 1"):
        labels("1", "2")


def test_a_total_row_is_left_out_and_a_decimal_comma_is_read():
    Path("a.csv").write_text("sentence1;sentence2;score\ngood;bad;3,5\nTotal;;3,5\n")
    with pytest.warns(UserWarning, match="an empty text, and are left out; the first is at a.csv, line 3"):
        arrays = prepared_samples(text_model("embeddings"), Path("a.csv"), Columns(), "y")
    assert (arrays["y"].tolist(), len(arrays["input_ids"])) == ([3.5], 2)


def test_predict_gives_each_line_its_answer():
    Path("a.txt").write_text("good\n\n  bad bad \n" * 400)
    model = saved(text_model("text-classification"))
    rows = predicted(f"{model} a.txt")
    assert [(one["line"], one["output"]["label"]) for one in rows[-2:]] == [
        (1198, "POSITIVE"),
        (1200, "NEGATIVE"),
    ]
    assert len(rows) == 800
    assert command(f"predict {model} a.txt -o answers.jsonl --top-k 2").stdout == ""
    assert len(json.loads(Path("answers.jsonl").read_text().splitlines()[0])["output"]) == 2
    assert "already one of" in command(f"predict {model} a.txt -o a.txt", 1).stderr


def test_predict_on_pairs():
    Path("a.csv").write_text("question,context\nwhere,to new york\n")
    assert predicted(f"{saved(text_model('question-answering'))} a.csv")[0]["output"]["answer"] == "new york"
    (row,) = predicted(
        f"{saved(text_model('embeddings'))} a.csv --text-column question --text-column context"
    )
    assert row["output"] == pytest.approx(oarlock.pipeline("model")(["where", "to new york"]), abs=1e-6)


def test_predict_finds_a_bad_line_before_it_answers_any():
    Path("a.txt").write_bytes(b"good\n" * 2000 + b"\xe9")
    result = command(f"predict {saved(text_model('text-classification'))} a.txt", 1)
    assert (result.stdout, "line 2001" in result.stderr) == ("", True)


def test_predict_takes_no_more_memory_for_a_longer_file():
    def peak(count):
        Path("a.txt").write_text(f"{'x' * 500}\n" * count)
        tracemalloc.start()
        command("predict model.oarlock a.txt -o answers.jsonl")
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    saved(text_model("text-classification"))
    assert peak(1100) * 1.5 > peak(4000)


def photos(count=3):
    random = np.random.default_rng(0)
    for channel, name in enumerate(["crimson", "Green", "blue"]):
        Path("photos", name).mkdir(parents=True)
        for number in range(count):
            values = random.integers(0, 100, (12, 12, 3), np.uint8)
            values[..., channel] += 150
            Image.fromarray(values).save(f"photos/{name}/{number}.{'JPG' if number % 2 else 'png'}")


def test_one_unreadable_image_is_named():
    photos()
    Path("photos/blue/1.JPG").write_bytes(Path("photos/blue/1.JPG").read_bytes()[:-20])
    Path("photos/._0.png").write_text("a Mac's")
    Path("photos/notes.pdf").touch()
    result = command(f"predict {saved(image_model())} photos --top-k 1", 1)
    rows = [json.loads(one) for one in result.stdout.splitlines()]
    assert [one["file"] for one in rows if "error" in one] == ["photos/blue/1.JPG"]
    assert [one["output"][0]["label"] for one in rows[:4]] == ["green"] * 3 + ["blue"]
    assert "notes.pdf" in result.stderr
    assert (
        "photos/blue/1.JPG cannot be read"
        in command("prune model.oarlock --calibration photos -o b.oarlock", 1).stderr
    )


@pytest.mark.parametrize("header", [None, [], [("file_name", "label")]])
def test_images_are_labelled_by_subfolders_or_by_a_table(header):
    photos(1)
    wanted = [1, 2, 0]
    if header is not None:
        rows = [("Green\\0.png", "2"), ("blue/0.png", "0"), ("crimson/0.png", "1")]
        Path("photos/labels.csv").write_text(written(header + rows))
        wanted = [2, 0, 1]
    for source in ["photos", "photos/labels.csv"][: 1 + (header is not None)]:
        arrays = prepared_samples(image_model(), Path(source), Columns(), "labels")
        assert arrays["labels"].tolist() == wanted
        assert arrays["pixel_values"].mean((2, 3)).argmax(1).tolist() == [1, 2, 0]


def test_compressing_on_texts_gives_a_file_that_serves():
    Path("texts").write_text("\n".join(sentences(100)))
    model = saved(text_model("embeddings"))
    outcome = json.loads(
        command(f"compress {model} --calibration texts --recipe int8 -o b.oarlock --json").stdout
    )
    assert (outcome["calibration_samples"], outcome["mask_input"]) == (84, "attention_mask=1")
    texts = sentences(5, 1)
    assert oarlock.pipeline("b.oarlock")(texts) == pytest.approx(oarlock.pipeline(model)(texts), abs=0.2)
    assert oarlock.compress(model, sentences(100), recipe="int8", budget=0.01).report.held_out_samples == 35
    timings = json.loads(command("bench b.oarlock --samples texts --seconds 0 --json").stdout)
    assert [one["inputs"]["input_ids"][0] for one in timings] == [1, 8]


def test_metrics_read_a_tables_labels():
    texts = sentences(120)
    rows = [(one, int(one.count("good") > one.count("bad"))) for one in texts]
    Path("a.tsv").write_text(written(rows, delimiter="\t"))
    report = oarlock.compress(
        text_model("text-classification"),
        "a.tsv",
        recipe="int8",
        metric="accuracy",
        text_column=1,
        label_column=2,
    ).report
    assert {one.name: one.value for one in report.agreement[0].figures}["accuracy before"] == 1
    vectors = oarlock.pipeline(saved(text_model("embeddings")), normalize_embeddings=True)(texts)
    pairs = zip(texts[::2], texts[1::2], (vectors[::2] * vectors[1::2]).sum(1), strict=True)
    Path("a.csv").write_text(written([("a", "b", "c"), *pairs]))
    columns = "--text-column a --text-column b --label-column c"
    result = command(
        f"compress model --calibration a.csv {columns} --metric spearman --recipe int8 -o b.oarlock --json"
    )
    figures = json.loads(result.stdout)["agreement"][0]["figures"]
    assert {one["name"]: one["value"] for one in figures}["Spearman before"] == pytest.approx(100)


@pytest.mark.parametrize(("activation", "kind"), [("softmax", "choices"), ("sigmoid", "values")])
def test_labels_that_stand_alone_have_no_top_choice(activation, kind):
    (model := text_model("text-classification")).metadata["serving"]["activation"] = activation
    assert oarlock.compress(model, sentences(60), recipe="int8", budget=0.5).report.agreement[0].kind == kind


def test_a_huge_file_is_sampled_throughout(monkeypatch):
    monkeypatch.setattr("oarlock_hub.samples._MOST_BYTES", 48 * 16 * 50)
    Path("a.txt").write_text("good\n" * 500 + "very bad\n" * 500)
    with pytest.warns(UserWarning, match="1,000 samples, of which 50"):
        arrays = prepared_samples(text_model("embeddings"), Path("a.txt"), Columns(), None)
    assert 15 < arrays["attention_mask"][:, -1].sum() < 35


def test_samples_or_an_output_that_do_not_suit_the_model():
    Path("a.txt").write_text("\n".join(sentences(40)))
    Path("empty.txt").write_text("\n")
    oarlock.jit.save(mlp(4, 4), "plain", [oarlock.static.InputSpec([None, 4])])
    saved(text_model("embeddings"))
    for line, message in {
        "plain.oarlock --calibration a.txt -o b.oarlock": "no tokenizer",
        "model.oarlock --calibration empty.txt -o b.oarlock": "holds no texts",
        "model.oarlock --calibration . -o b.oarlock": "is a folder",
        "model.oarlock -o folder": "only a Hugging Face model",
    }.items():
        assert message in command(f"prune {line}", 1).stderr
