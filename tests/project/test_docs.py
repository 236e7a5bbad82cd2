"""The examples and the docs' Python blocks run, and the docs' links lead somewhere."""

import gzip
import re
import runpy
import sys
import types
from pathlib import Path

import numpy as np
import pytest

import oarlock
from helpers import blocks_of, most_in_a_group
from oarlock._kernel.ir import registry
from oarlock_hookspecs import hooks
from onnx_helpers import exported
from runner_helpers import finished

ROOT = Path(__file__).parents[2]
NEEDS_THE_HUB = ROOT / "docs" / "hub-tutorial.md"  # which test_install.py runs
PAGES = [
    ROOT / "README.md",
    ROOT / "CHANGELOG.md",
    ROOT / "CONTRIBUTING.md",
    *sorted((ROOT / "docs").glob("*.md")),
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_runs_from_top_to_bottom(page, tmp_path, monkeypatch, capsys):
    """A `text` block straight after a Python block is what that prints.

    A block that starts with a file's name is added to that file, and an `sh` block has commands.
    """
    monkeypatch.chdir(tmp_path)
    text, names = page.read_text(encoding="utf-8"), {"__name__": "page"}
    for kind, code, printed in blocks_of(page) if page != NEEDS_THE_HUB else []:
        if file := re.match(r"# (\w+\.\w+)\n", code):
            with Path(file[1]).open("a", encoding="utf-8") as target:
                target.write(code[file.end() :])
        elif kind == "sh":
            assert finished(["sh", "-ec", code]).stderr == ""
        elif kind == "python":
            exec(compile(code, page.name, "exec"), names)
            assert capsys.readouterr().out == printed
    for link, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / (link or page.name)
        assert target.exists(), link
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8").lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles], link


def test_the_hook_reference_is_current_and_says_what_each_must():
    script = runpy.run_path(str(ROOT / "docs" / "hook_reference.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["render"](), "run make docs"
    for name in set(hooks.__all__) - {"hookimpl"}:
        text = " ".join(getattr(hooks, name).__doc__.split())
        assert re.search(r"\b([Ww]hen|[Bb]efore|after)\b", text), name
        assert re.search("are merged|first answer wins|are ignored|a chain|not combined", text), name
        assert "`None`" in text, name


def test_every_kernel_that_a_backend_needs_is_listed():
    text = (ROOT / "docs" / "backends.md").read_text(encoding="utf-8")
    needed = [name for name, op in registry.BUILT_IN.items() if op.decomposition is None]
    assert [name for name in needed if f"`{name}`" not in text] == []


def test_the_listed_onnx_ops_are_the_supported_ones():
    quoted = re.findall(r"^> (.*)", (ROOT / "docs" / "onnx.md").read_text(encoding="utf-8"), re.MULTILINE)
    assert re.findall(r"[\w.]*\w", " ".join(quoted)) == oarlock.onnx.supported_ops()


def test_the_static_sparsity_script(engine):
    script = runpy.run_path(str(ROOT / "examples" / "static_asp.py"))
    sparse, dense = (script["main"].var(f"need_{kind}_fc.w_0").numpy() for kind in ("sparse", "dense"))
    assert (most_in_a_group(sparse), most_in_a_group(sparse.T), (sparse != 0).mean()) == (2, 2, 0.5)
    assert dense.all()
    assert script["losses"][-1] < script["losses"][0] / 2


def test_the_fashion_mnist_example_on_made_up_images(tmp_path, monkeypatch, capsys):
    labels = np.arange(130, dtype="uint8") % 2
    for split in ("train", "t10k"):
        (tmp_path / f"{split}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(bytes(8) + labels.tobytes()))
        images = np.repeat(labels * 200, 28 * 28)
        (tmp_path / f"{split}-images-idx3-ubyte.gz").write_bytes(gzip.compress(bytes(16) + images.tobytes()))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["fashion_mnist.py", "--data", "."])
    runpy.run_path(str(ROOT / "examples" / "fashion_mnist.py"), run_name="__main__")
    assert capsys.readouterr().out.endswith("loaded again: 100.00%\n")


def test_the_fine_tuning_example_on_a_tiny_bert(tmp_path, monkeypatch, capsys):
    def tokenize(texts, padding):
        ids = [[1, *(ord(word[0]) % 50 for word in text.split())] for text in texts]
        return {"input_ids": ids, "attention_mask": np.ones_like(ids)}

    hub = types.SimpleNamespace(from_pretrained=lambda name: tokenize)
    monkeypatch.setitem(sys.modules, "transformers", types.SimpleNamespace(AutoTokenizer=hub))
    monkeypatch.chdir(tmp_path)
    for split in ("train", "dev"):
        Path(f"{split}.tsv").write_text("very good\t1\nvery poor\t0\n" * 10)
    oarlock.incubate.asp.prune_model(model := oarlock.onnx.load(exported("bert-script")))
    oarlock.jit.save(model, "pruned")
    command = "example pruned tuned --data . --steps 60 --learning-rate 0.02"
    monkeypatch.setattr(sys, "argv", command.split())
    runpy.run_path(str(ROOT / "examples" / "finetune_distilbert.py"), run_name="__main__")
    assert capsys.readouterr().out.endswith("loaded: 20 of 20 correct, 14 weights at 2:4\n")


def test_every_layer_and_function_is_listed_for_paddle_users():
    def home(name):
        return getattr(getattr(oarlock, name), "__module__", "")

    text = (ROOT / "docs" / "coming-from-paddle.md").read_text(encoding="utf-8")
    functions = [name for name in oarlock.__all__ if ".ops." in home(name) or ".functions." in home(name)]
    modules = (oarlock.nn, oarlock.nn.functional, oarlock.optimizer.lr, oarlock.io, oarlock.metric)
    names = functions + [name for module in modules for name in module.__all__]
    assert [name for name in names if not re.search(rf"[`.]{name}[`.]", text)] == []
