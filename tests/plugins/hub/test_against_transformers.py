"""Small random models in folders, beside transformers and sentence-transformers. Run by `make test-hub`."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import oarlock
from helpers import most_in_a_group
from hub_helpers import TAGS, VOCABULARY, command, sentences
from oarlock.static import InputSpec

pytestmark = [
    pytest.mark.hub,
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
]

SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
TEXTS = [*sentences(20), "Ada Lovelace went to Zürich in 1843, or to New York?", "good " * 100, ""]
PAIRS = list(zip(TEXTS, TEXTS[::-1], strict=True))[1:-1]


@pytest.fixture
def torch():
    import torch

    torch.manual_seed(0)
    return torch


@pytest.fixture
def transformers(torch):
    import transformers

    return transformers


@pytest.fixture
def text_folder(transformers):
    def save(architecture, folder="model", **settings):
        kind = getattr(transformers, architecture)
        own = {
            "vocab_size": len(VOCABULARY),
            "max_position_embeddings": 48,
            "initializer_range": 0.3,
            "pad_token_id": 0,
        }
        kind(kind.config_class(**SIZES | own | settings)).save_pretrained(folder)
        transformers.BertTokenizer(VOCABULARY, model_max_length=40).save_pretrained(folder)
        return folder

    return save


@pytest.fixture
def image_folder(transformers, torch):
    def save(kind):
        if kind == "resnet":
            config = transformers.ResNetConfig(
                embedding_size=16, hidden_sizes=[32, 64], depths=[1, 1], num_labels=7
            )
            model = transformers.ResNetForImageClassification(config)
            with torch.no_grad():
                model.train()(torch.randn(4, 3, 32, 32) * 3)  # so that BatchNorm has statistics
            processor = transformers.ConvNextImageProcessorPil(size={"shortest_edge": 32})
        else:
            config = transformers.ViTConfig(
                image_size=32, patch_size=8, num_labels=7, initializer_range=0.3, **SIZES
            )
            model = transformers.ViTForImageClassification(config)
            processor = transformers.ViTImageProcessorPil(size={"height": 32, "width": 32})
        model.save_pretrained("model")
        processor.save_pretrained("model")
        return "model"

    return save


@pytest.fixture
def sentence_model(text_folder):
    def save(modes, dense=False, **settings):
        from sentence_transformers import SentenceTransformer
        from sentence_transformers.sentence_transformer import modules

        parts = [
            modules.Transformer(text_folder("BertModel", "base"), max_seq_length=12),
            modules.Pooling(32, modes),
        ]
        parts += [modules.Dense(32, 24), modules.Normalize()] * dense
        (model := SentenceTransformer(modules=parts, **settings)).save("model", create_model_card=False)
        return model

    return save


def close(results):
    if isinstance(results, list):
        return list(map(close, results))
    return results | {"score": pytest.approx(results["score"], abs=1e-4)}


def images():
    random = np.random.default_rng(0)
    return [
        Image.fromarray(random.integers(0, 256, (*size, 3), np.uint8))
        for size in [(50, 71), (33, 20), (32, 32)]
    ]


@pytest.mark.parametrize(
    ("modes", "dense"),
    [("mean", True), (("cls", "max", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"), False)],
)
def test_embeddings(sentence_model, modes, dense):
    original = sentence_model(modes, dense, prompts={"query": "where "}, default_prompt_name="query")
    for given in ("model", original):
        assert oarlock.pipeline(given)(TEXTS) == pytest.approx(original.encode(TEXTS), abs=1e-4)


@pytest.mark.parametrize("settings", [{}, {"problem_type": "multi_label_classification"}])
def test_text_classification(text_folder, transformers, settings):
    folder = text_folder("BertForSequenceClassification", num_labels=3, **settings)
    ours, theirs = oarlock.pipeline(folder), transformers.pipeline("text-classification", folder)
    for given in (TEXTS, TEXTS[0], {"text": "good", "text_pair": "bad"}):
        for options in ({}, {"top_k": None}, {"top_k": 2, "function_to_apply": "none"}):
            assert ours(given, **options) == close(theirs(given, truncation=True, **options))


def test_texts_and_pairs_together_in_a_model_that_counts_its_end_tokens(text_folder, transformers):
    sizes = {"d_model": 32, "decoder_layers": 1, "decoder_attention_heads": 2, "init_std": 0.3}
    sizes |= {"encoder_ffn_dim": 64, "decoder_ffn_dim": 64}
    folder = text_folder("BartForSequenceClassification", eos_token_id=VOCABULARY["[SEP]"], **sizes)
    inputs = ["a good film", {"text": "good", "text_pair": "bad"}, "a [SEP] b [SEP]", "very bad film"]
    ours, theirs = oarlock.pipeline(folder), transformers.pipeline("text-classification", folder)
    assert ours(inputs, top_k=None) == close(theirs(inputs, top_k=None))


def test_reranking(text_folder):
    from sentence_transformers import CrossEncoder

    original = CrossEncoder(text_folder("BertForSequenceClassification", num_labels=1))
    rerank = oarlock.pipeline("model")
    assert [one["score"] for one in rerank(PAIRS)] == pytest.approx(original.predict(PAIRS), abs=1e-4)
    assert rerank.rank("a film", TEXTS[:9], top_k=4) == close(original.rank("a film", TEXTS[:9], top_k=4))


def test_token_classification(text_folder, transformers):
    folder = text_folder("BertForTokenClassification", id2label=dict(enumerate(TAGS)))
    ours, theirs = oarlock.pipeline(folder), transformers.pipeline("token-classification", folder)
    for strategy in ("none", "simple", "first", "average", "max"):
        assert ours(TEXTS, aggregation_strategy=strategy) == close(
            theirs(TEXTS, aggregation_strategy=strategy)
        )
    options = {"aggregation_strategy": "simple", "stride": 5}
    assert ours(" ".join(TEXTS), **options) == close(theirs(" ".join(TEXTS), **options))


def test_question_answering(text_folder, transformers, torch):
    folder = text_folder("BertForQuestionAnswering")
    model, answer = transformers.BertForQuestionAnswering.from_pretrained(folder), oarlock.pipeline(folder)
    for question, context in zip(TEXTS[:5], TEXTS[5:], strict=False):
        with torch.no_grad():
            logits = model(
                **transformers.AutoTokenizer.from_pretrained(folder)(question, context, return_tensors="pt")
            )
        words = context.split()
        own = [0, *range(-len(words) - 1, -1)]
        starts, ends = (one[0, own].softmax(0)[1:] for one in logits.values())
        first, last = divmod(int(torch.outer(starts, ends).triu().argmax()), len(words))
        found = answer(question, context, align_to_words=False)
        assert found["answer"] == " ".join(words[first : last + 1])
        assert found["score"] == pytest.approx(float(starts[first] * ends[last]), abs=1e-4)


@pytest.mark.parametrize("kind", ["resnet", "vit"])
def test_image_classification(image_folder, transformers, kind):
    folder = image_folder(kind)
    assert oarlock.pipeline(folder)(images()) == close(
        transformers.pipeline("image-classification", folder)(images())
    )


def test_a_decoder_gets_its_cache_and_compresses_on_text(text_folder):
    folder = text_folder("LlamaForCausalLM", num_key_value_heads=1)
    Path("texts.txt").write_text("\n".join(sentences(80)))
    outcome = json.loads(
        command(f"compress {folder} --calibration texts.txt --recipe int8 -o a.oarlock --json").stdout
    )
    assert outcome["drift"]["name"] == "rise in perplexity"
    assert oarlock.jit.load("a").output_names[-1] == "present.1.value"
    with pytest.raises(ValueError, match="no pipeline for text-generation"):
        oarlock.pipeline("a.oarlock")


@pytest.mark.parametrize("job", ["prune --permute", "compress --recipe 2:4-int8"])
def test_a_folder_with_zeros_loads_in_sentence_transformers(sentence_model, job):
    from sentence_transformers import SentenceTransformer

    sentence_model("mean", dense=True)
    Path("texts.txt").write_text("\n".join(sentences(80)))
    for output in ("pruned", "pruned.oarlock"):
        command(f"{job} model --calibration texts.txt --prune-output-layer -o {output}")
    loaded = SentenceTransformer("pruned")
    assert len({one.stat().st_mode for one in Path("pruned").rglob("*.*")}) == 1
    weights = [
        one.detach().numpy()
        for name, one in loaded.named_parameters()
        if "layer." in name or "linear" in name
    ]
    assert [most_in_a_group(one.T) for one in weights if one.ndim == 2] == [2] * 13
    tolerance = 1e-4 if "prune" in job else 0.05
    assert loaded.encode(TEXTS) == pytest.approx(oarlock.pipeline("pruned.oarlock")(TEXTS), abs=tolerance)
    assert "exists already" in command(f"{job} model -o pruned", 1).stderr


@pytest.mark.parametrize("job", ["prune", "compress --recipe 2:4-int8"])
def test_a_folder_with_zeros_keeps_its_batch_norms(image_folder, transformers, job):
    image_folder("resnet")
    for output in ("pruned", "pruned.oarlock"):
        command(f"{job} model -o {output}")
    theirs = transformers.pipeline("image-classification", "pruned", function_to_apply="none", top_k=7)
    weight = theirs.model.resnet.encoder.stages[1].layers[0].layer[1].convolution.weight
    assert float((weight == 0).float().mean()) == pytest.approx(0.5, abs=0.01)
    ours = oarlock.pipeline("pruned.oarlock", function_to_apply="none", top_k=7)
    for one, other in zip(ours(images()), theirs(images()), strict=True):
        wanted = {each["label"]: each["score"] for each in other}
        assert {each["label"]: each["score"] for each in one} == pytest.approx(wanted, abs=0.02)


def test_a_published_file_is_used_only_while_it_agrees(text_folder, monkeypatch):
    source = oarlock.extension.files.open_model(text_folder("BertForSequenceClassification"))
    wanted = oarlock.pipeline(source.load())(TEXTS)
    Path("model/onnx").mkdir()
    shutil.copy(source.file, "model/onnx/model.onnx")
    with monkeypatch.context() as patch:
        patch.setattr("torch.onnx.export", lambda *_, **__: pytest.fail("it was exported"))
        assert oarlock.pipeline("model")(TEXTS) == wanted
        Path("model/model.safetensors").unlink()
        assert oarlock.pipeline("model")(TEXTS) == wanted
    text_folder("BertForSequenceClassification")
    with pytest.warns(UserWarning, match="'logits' is off by .* so the model is exported again"):
        assert oarlock.pipeline("model")(TEXTS) != wanted
    assert onnx.load("model/onnx/model.onnx") == onnx.load(source.file)


def edited(file, **changes):
    Path(file).write_text(json.dumps(json.loads(Path(file).read_text()) | changes))


def test_no_code_of_a_repository_runs(text_folder, torch):
    folder = text_folder("BertModel")
    Path(folder, "own.py").write_text("open('ran', 'w')")
    edited("model/tokenizer_config.json", auto_map={"AutoTokenizer": ["own.Own", "own.Own"]})
    edited("model/config.json", attn_implementation="some/kernel", auto_map={"AutoModel": "own.Own"})
    assert oarlock.pipeline(folder)("good").shape == (32,)

    class Trap:
        def __reduce__(self):
            return open, ("ran", "w")

    Path("model/model.safetensors").unlink()
    torch.save({"weight": Trap()}, "model/pytorch_model.bin")
    assert "transformers cannot load" in command("inspect model", 1).stderr
    edited("model/config.json", architectures=["Own"])
    assert "needs code from its repository" in command("inspect model", 1).stderr
    Path("model/modules.json").write_text(json.dumps([{"path": "", "type": "own.Transformer"}]))
    edited("model/config.json", architectures=["BertModel"])
    assert "has the modules ['own.Transformer']" in command("inspect model", 1).stderr
    assert not Path("ran").exists()


def test_an_incomplete_folder_is_refused(text_folder):
    folder = text_folder("BertModel")
    edited("model/config.json", architectures=["BertForTokenClassification"])
    assert "lacks the weights ['classifier.bias'" in command(f"inspect {folder}", 1).stderr
    edited("model/config.json", architectures=["BertForMaskedLM"])  # as all-mpnet-base-v2 says
    assert "For embeddings, from model" in command(f"inspect {folder}").stdout
    edited("model/config.json", architectures=["BertForMultipleChoice"])
    assert "is a BertForMultipleChoice" in command(f"inspect {folder}", 1).stderr
    edited("model/config.json", architectures=["BertModel"])
    Path("model/tokenizer.json").unlink()
    assert "has no tokenizer" in command(f"inspect {folder}", 1).stderr
    assert "has no config.json" in command("inspect .", 1).stderr


def test_a_module_of_transformers_keeps_its_tokenizer_and_its_mode(text_folder, transformers):
    module = transformers.BertForSequenceClassification.from_pretrained(text_folder("BertModel")).train()
    ours = oarlock.pipeline(oarlock.hub.load(module))(TEXTS[:5])
    assert all(one.training for one in module.modules())
    tokenizer = transformers.AutoTokenizer.from_pretrained("model")
    assert ours == close(
        transformers.pipeline("text-classification", module.eval(), tokenizer=tokenizer)(TEXTS[:5])
    )


def test_any_torch_module(torch):
    module = torch.nn.Sequential(
        torch.nn.Linear(16, 64), torch.nn.Dropout(), torch.nn.ReLU(), torch.nn.Linear(64, 4)
    )
    x = torch.randn(100, 16)
    small = oarlock.compress(module, x.numpy(), recipe="int8", input_spec=[InputSpec([None, 16])])
    assert small(x.numpy()).numpy() == pytest.approx(module.eval()(x).detach().numpy(), abs=0.03)
    assert oarlock.hub.load(module, input_spec=[x]).input_spec[0].shape == (100, 16)
    with pytest.raises(ValueError, match="give an InputSpec"):
        oarlock.compress(module, recipe="int8")
    with pytest.raises(ValueError, match="does not run on inputs"):
        oarlock.hub.load(module, input_spec=[InputSpec([None, 8])])


def test_an_export_that_builds_a_size_in_is_not_used(torch):
    class Sized(torch.nn.Module):
        def forward(self, x):
            return x / len(x)

    class Branching(torch.nn.Module):
        def forward(self, x):
            return x.sin() if len(x) == 2 else x.cos()

    specs = [InputSpec([None, 4])]
    assert oarlock.hub.load(Sized(), input_spec=specs)(oarlock.ones([5, 4])).numpy() == pytest.approx(0.2)
    with pytest.raises(ValueError, match=r"(?s)cannot be exported.*TorchScript: its 'output' is off"):
        oarlock.hub.load(Branching(), input_spec=specs)
