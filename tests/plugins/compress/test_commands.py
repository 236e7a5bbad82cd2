"""`oarlock prune`, `inspect` and `bench`, as a user calls them."""

import html.parser
import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import oarlock
from helpers import mlp, most_in_a_group, normal
from oarlock._cli import main
from oarlock.static import InputSpec
from onnx_helpers import exported, feed_for, run_onnxruntime, write_graph


@pytest.fixture(autouse=True)
def _in_a_folder_with_bert(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(exported("bert-script"), "bert.onnx")
    np.savez("samples.npz", **feed_for("bert", 200))


def run(command):
    result = CliRunner().invoke(main, command.split(), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def data(command):
    return json.loads(run(f"{command} --json").stdout, parse_constant=pytest.fail)


def failure(command):
    before = {path: path.read_bytes() for path in Path().iterdir()}
    result = CliRunner().invoke(main, command.split(), catch_exceptions=False)
    assert result.exit_code != 0
    assert {path: path.read_bytes() for path in Path().iterdir()} == before
    return " ".join(result.stderr.split())


def skipped(outcome):
    return {row["name"]: row["skipped"] for row in outcome["weights"] if row["skipped"]}


def test_the_one_command(monkeypatch):
    # The verdict's wording follows the speed, which for so small a model a real clock leaves to chance.
    monkeypatch.setattr(
        "oarlock_compress._timing.call_times",
        lambda runners, feeds, seconds: [[2e-3], [1e-3]][: len(runners)],
    )
    result = run("prune bert.onnx --calibration samples.npz -o small.oarlock")
    rows = {cells[0]: " ".join(cells[1:]) for line in result.stdout.splitlines() if (cells := line.split())}
    assert "2:4" in rows["bert.encoder.layer.0.attention.self.query.weight"]
    assert "% native sparse 2:4" in rows["bert.encoder.layer.0.attention.self.query.weight"]
    assert "the output layer" in rows["classifier.weight"]
    assert "an embedding" in rows["bert.embeddings.word_embeddings.weight"]
    for expected in (
        "of the bytes",
        "2.00x as fast",
        "95% interval",
        "on 20 held-out samples",
        "99th percentile",
        "sparsegpt, calibrated on 180",
        "attention_mask=1",
    ):
        assert expected in result.stdout
    assert "pruning 13/13" in result.stderr
    assert (
        most_in_a_group(oarlock.jit.load("small").state_dict()["bert.encoder.layer.1.output.dense.weight"])
        == 2
    )


def test_the_figures_are_those_of_the_written_file():
    np.savez("other.npz", **(feed := feed_for("bert", 50, seed=1)))
    outcome = data("prune bert.onnx --calibration samples.npz --held-out other.npz -o small.onnx")
    (dense,), (pruned,) = (run_onnxruntime(file, feed) for file in ("bert.onnx", "small.onnx"))
    (agreement,) = outcome["agreement"]
    assert agreement["relative_error"] == pytest.approx(
        np.linalg.norm(pruned - dense) / np.linalg.norm(dense), 1e-3
    )
    assert agreement["same_top_choice"] == (pruned.argmax(1) == dense.argmax(1)).mean()
    assert (outcome["calibration_samples"], outcome["held_out_samples"]) == (200, 50)
    assert outcome["bytes_after"] == Path("small.onnx").stat().st_size
    assert all(one["seconds_after"] > 0 for one in outcome["latency"])


def test_a_weights_error_is_that_of_its_layers_results():
    oarlock.jit.save(model := mlp(16, 8, 4), "mlp", [InputSpec([None, 16], name="x")])
    np.savez("x.npz", x=(x := normal(64, 16) * abs(normal(16))))
    np.savez("y.npz", x=normal(16, 16, seed=1))
    outcome = data("prune mlp.oarlock --calibration x.npz --held-out y.npz -o small.oarlock --keep 1:4")
    dense, pruned = x @ model[0].weight.numpy(), x @ oarlock.jit.load("small").parameters()[0].numpy()
    assert outcome["weights"][0]["pattern"] == "1:4"
    assert outcome["weights"][0]["error"] == pytest.approx(
        np.linalg.norm(pruned - dense) / np.linalg.norm(dense), 1e-3
    )


def test_calibration_helps():
    options = "prune bert.onnx --calibration samples.npz -o small.oarlock"
    errors = [
        data(f"{options} {more}")["agreement"][0]["relative_error"]
        for more in ("--permute", "--mask-algo mask_2d_best")
    ]
    assert errors[0] < errors[1] / 2


@pytest.mark.parametrize(
    ("name", "weight", "reason"),
    [
        ("gpt2-script", "lm_head.weight", "a copy of an embedding"),
        ("gpt2-dynamo", "lm_head.weight_1", "a copy of an embedding"),
        ("vit-dynamo", "classifier.weight", "the output layer"),
        ("resnet-script", "resnet.embedder.embedder.convolution.weight", "fewer than 4 inputs"),
    ],
)
def test_what_stays_dense_by_default(name, weight, reason):
    np.savez("samples.npz", **feed_for(name, 50))
    outcome = data(f"prune {exported(name)} --calibration samples.npz -o small.oarlock")
    assert skipped(outcome)[weight].startswith(reason)
    assert oarlock.jit.load("small").state_dict()[weight].numpy().all()
    assert 0 < outcome["agreement"][0]["relative_error"] < 1


def test_an_embedding_that_a_product_transposes_stays_dense():
    text = """g (int64[n] ids) => (float[n, 12] y) {
        rows = Gather(table, ids)
        hidden = MatMul(rows, w)
        head = Transpose(table)
        y = MatMul(hidden, head)
    }"""
    write_graph("tied.onnx", text, table=normal(12, 8), w=normal(8, 8))
    outcome = data("prune tied.onnx -o small.oarlock --prune-output-layer")
    assert skipped(outcome) == {"table": "an embedding, tied to a product"}


def test_the_defaults_can_be_lifted():
    command = f"prune {exported('gpt2-script')} -o small.oarlock --prune-embedding-copies"
    assert skipped(data(command))["lm_head.weight"].startswith("the output layer")
    assert "lm_head.weight" not in skipped(data(f"{command} --prune-output-layer"))


def test_a_last_block_is_no_output_layer():
    layer = oarlock.nn.TransformerEncoderLayer(16, 2, 32)
    oarlock.jit.save(layer, "encoder", [InputSpec([None, None, 16])])
    assert skipped(data("prune encoder.oarlock -o small.onnx")) == {}


def test_exclusions():
    outcome = data("prune bert.onnx -o small.oarlock --exclude bert.encoder.layer.0 --exclude *.query")
    assert sum(reason.startswith("excluded") for reason in skipped(outcome).values()) == 7
    assert "'bert.encoder.lay' matches nothing" in failure(
        "prune bert.onnx -o new.oarlock --exclude bert.encoder.lay"
    )
    assert "nothing was pruned" in failure("prune bert.onnx -o new.oarlock --exclude bert")


def test_a_fixed_batch_size_is_kept_to():
    oarlock.jit.save(mlp(8, 8, 4), "mlp", [InputSpec([4, 8], name="x")])
    np.savez("x.npz", x=normal(43, 8))
    result = run("prune mlp.oarlock --calibration x.npz -o small.oarlock")
    assert "3 are left out" in result.stderr
    assert "calibrated on 24" in result.stdout


def test_padding_is_not_cut_from_a_model_that_reads_it():
    class Averaging(oarlock.nn.Layer):
        def __init__(self):
            super().__init__()
            self.body = mlp(8, 8, 4)

        def forward(self, x, valid):
            return self.body(x).mean(1)

    oarlock.jit.save(
        Averaging(), "model", [InputSpec(["b", "s", 8], name="x"), InputSpec(["b", "s"], "bool", "valid")]
    )
    np.savez("x.npz", x=normal(40, 9, 8), valid=np.tile(np.arange(9) < 4, (40, 1)))
    outcome = data("prune model.oarlock --calibration x.npz --mask-input valid -o small.oarlock")
    assert (outcome["mask_input"], outcome["latency"][0]["inputs"]["x"]) == ("valid=1", [1, 9, 8])


def test_padding_is_left_out_of_an_output_with_a_score_for_each_position():
    class Scoring(oarlock.nn.Layer):
        def __init__(self):
            super().__init__()
            self.body = mlp(8, 8, 1)

        def forward(self, x, mask):
            return oarlock.where(mask, self.body(x).squeeze(2), -1e4)

    oarlock.jit.save(
        Scoring(), "model", [InputSpec(["b", "s", 8], name="x"), InputSpec(["b", "s"], "bool", "mask")]
    )
    np.savez("x.npz", x=(x := normal(20, 9, 8)), mask=(mask := np.arange(9) < np.arange(20)[:, None] % 9 + 1))
    (agreement,) = data("prune model.oarlock --held-out x.npz -o small.oarlock")["agreement"]
    dense, pruned = (oarlock.jit.load(name)(x, mask).numpy()[mask] for name in ("model", "small"))
    assert agreement["relative_error"] == pytest.approx(
        np.linalg.norm(pruned - dense) / np.linalg.norm(dense), 1e-3
    )


def test_the_output_layer_is_found_behind_a_cast():
    text = (
        "g (float[n, 8] x) => (float[n, 8] y) { h = MatMul(x, a) wide = Cast<to = 1>(b) y = MatMul(h, wide) }"
    )
    write_graph("cast.onnx", text, a=normal(8, 8), b=normal(8, 8, seed=1).astype("float16"))
    assert list(skipped(data("prune cast.onnx -o small.oarlock"))) == ["b"]


IDS, MASK = feed_for("bert", 20).values()


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"ids": IDS, "attention_mask": MASK}, "holds the arrays ['ids', 'attention_mask']"),
        ({"arr_0": IDS, "arr_1": MASK}, "lacks ['input_ids', 'attention_mask']"),
        ({"input_ids": IDS + 0.5, "attention_mask": MASK}, ".5, which would become"),
        ({"input_ids": IDS[0], "attention_mask": MASK}, "is int64[10]"),
        ({"input_ids": IDS, "attention_mask": MASK[:, :5]}, "is int64[20, 5]"),
        ({"input_ids": IDS, "attention_mask": MASK[:5]}, "equally many"),
        ({"input_ids": IDS[:0], "attention_mask": MASK[:0]}, "equally many"),
        (
            {"input_ids": np.array([[1], [1, 2]], object), "attention_mask": MASK},
            "pad them to one length",
        ),
    ],
)
def test_wrong_samples_say_what_the_model_expects(arrays, message):
    np.savez("wrong.npz", **arrays)
    error = failure("prune bert.onnx --calibration wrong.npz -o small.oarlock")
    assert message in error
    assert "input_ids: int64[batch, sequence], attention_mask: int64[batch, sequence]" in error


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("-o small.pt", "must end in .oarlock or .onnx"),
        ("-o bert.onnx", "already one of this command's files"),
        ("-o bert.onnx/small.oarlock", "cannot be written"),
        ("-o small.oarlock --keep 4:2", "as in 2:4"),
        ("-o small.oarlock --mask-algo wanda", "add --calibration"),
        ("-o small.oarlock --calibration bert.onnx", "not an .npz file"),
        ("-o small.oarlock --calibration samples.npz --mask-input input_ids", "['attention_mask'] would do"),
        ("-o small.oarlock --calibration large.npz", "out of range"),
        ("-o small.oarlock --calibration one.npz", "too few"),
    ],
)
def test_a_refused_command_writes_nothing(options, message):
    np.savez("large.npz", input_ids=IDS + 50, attention_mask=MASK)
    np.savez("one.npz", input_ids=IDS[:1], attention_mask=MASK[:1])
    assert message in failure(f"prune bert.onnx {options}")


def test_the_report_stands_alone_and_names_are_only_text():
    name = "<script>$\\oops$[bold]\x1b[2J"
    path = write_graph(
        "odd.onnx", "g (float[n, 8] x) => (float[n, 8] y) { y = MatMul(x, w) }", w=normal(8, 8)
    )
    model = onnx.load(path)
    model.graph.initializer[0].name = model.graph.node[0].input[1] = name
    onnx.save(model, path)
    np.savez("x.npz", x=normal(50, 8))
    result = run(
        "prune odd.onnx --calibration x.npz -o small.oarlock --prune-output-layer --report report.html"
    )
    assert "[bold]\\x1b[2J" in result.stdout

    tags, text, parser = [], [], html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = text.append
    parser.feed(Path("report.html").read_text(encoding="utf-8"))
    assert name in text
    assert {"script", "link", "a"}.isdisjoint(tag for tag, _ in tags)
    assert [found["src"][:19] for _, found in tags if "src" in found] == ["data:image/svg+xml;"] * 3


def test_inspect_either_format():
    run("prune bert.onnx -o small.oarlock")
    dense, pruned = data("inspect bert.onnx"), data("inspect small.oarlock")
    assert dense["inputs"][0] == {"name": "input_ids", "dtype": "int64", "shape": ["batch", "sequence"]}
    assert (
        pruned["outputs"]
        == dense["outputs"]
        == [{"name": "logits", "dtype": "float32", "shape": ["batch", 3]}]
    )
    assert dense["bytes"] == Path("bert.onnx").stat().st_size
    assert {(one["pattern"], one["density"]) for one in pruned["weights"]} == {(None, 1), ("2:4", 0.5)}
    output = run("inspect small.oarlock --plan").stdout
    assert "13 of 17 weights are pruned" in output
    assert "Plan of" in output
    assert "must end in" in failure("inspect samples.npz")


def test_bench():
    run("prune bert.onnx -o small.oarlock")
    rows = data("bench bert.onnx small.oarlock --seconds 0 --batch 3 --size sequence=7")
    assert [(row["file"], row["inputs"]["input_ids"]) for row in rows] == [
        ("bert.onnx", [3, 7]),
        ("small.oarlock", [3, 7]),
    ]
    assert rows[1]["speedup"] == rows[0]["seconds"] / rows[1]["seconds"]
    assert "input_ids [8, 10]" in run("bench small.oarlock --seconds 0 --samples samples.npz").stdout
    assert "choose others with --size" in failure("bench bert.onnx")  # it has only 24 positions
    assert "no free size 'length'" in failure("bench bert.onnx --size length=3")


def test_a_plugin_adds_a_format(oarlock_plugins):
    class Reversed:
        def load(self, path):
            Path("plain.oarlock").write_bytes(path.read_bytes()[::-1])
            return oarlock.jit.load("plain")

        def save(self, layer, path):
            oarlock.jit.save(layer, "plain")
            path.write_bytes(Path("plain.oarlock").read_bytes()[::-1])

        def stored_bytes(self, path):
            return path.stat().st_size

        @oarlock.hookimpl
        def oarlock_model_formats(self):
            return {".kcolrao": self}

    oarlock_plugins.register(Reversed())
    run("prune bert.onnx -o small.kcolrao")
    assert data("inspect small.kcolrao")["parameters"] == data("inspect bert.onnx")["parameters"]
