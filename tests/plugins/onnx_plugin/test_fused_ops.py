"""onnxruntime's fused float operators, against onnxruntime."""

import numpy as np
import onnx
import onnxruntime
import pytest
from oarlock.onnx import UnsupportedModelError, load

import oarlock
from helpers import assert_close, most_in_a_group, normal
from onnx_helpers import exported, feed_for, run_onnxruntime
from onnx_nodes import assert_as_in_onnxruntime, kernels_of, node, write_nodes

X, FREE = normal(3, 5, 8), {"x": ("batch", "length")}
PADDING = (np.arange(5) < np.array([[5], [2], [4]])).astype("int32")
VECTORS = {"gamma": normal(8, seed=1), "beta": normal(8, seed=2), "bias": normal(8, seed=3)}
PACKED = {"w": normal(8, 24) / 3, "b": normal(24)}


@pytest.fixture
def path(tmp_path, oarlock_plugins):
    oarlock_plugins.unregister(name="native")
    return tmp_path / "model.onnx"


MASKS = {
    "ends": (np.int32([5, 2, 0]), ["batch"]),
    "ends of another name": (np.int32([5, 2, 4]), ["count"]),
    "ends and starts": (np.int32([5, 2, 4, 1, 0, 2]), ["count"]),
    "padding": (PADDING, ["batch", "length"]),
    "one column": (np.int32([[1], [0], [1]]), ["batch"]),
    "for each query": ((normal(3, 5, 5) > -0.5).astype("int32") | np.eye(5, dtype="int32"), ["batch"]),
}


@pytest.mark.parametrize("form", MASKS)
@pytest.mark.parametrize("options", [{}, {"unidirectional": 1, "scale": 0.3, "mask_filter_value": -3.0}])
def test_attention_with_each_form_of_mask(form, options, path):
    feed = {"x": X, "mask": MASKS[form][0]}
    nodes = [node("ms.Attention", "x w b mask", num_heads=2, **options)]
    write_nodes(path, nodes, feed, PACKED, FREE | {"mask": MASKS[form][1]})
    assert_as_in_onnxruntime(path, feed, tolerance=1e-3 if form == "ends" else 1e-5)  # which has a blind row


def test_a_mask_for_the_longest_sequence_is_cut(path):
    """onnxruntime has this form only on a GPU."""
    whole = (normal(3, 1, 7, 7) > 0).astype("int32") | np.eye(7, dtype="int32")
    nodes, part = (
        [node("ms.Attention", "x w b mask", num_heads=2)],
        {"x": X, "mask": whole[:, 0, :5, :5].copy()},
    )
    (expected,) = run_onnxruntime(write_nodes(path, nodes, part, PACKED), part)
    assert_close(load(write_nodes(path, nodes, {"x": X, "mask": whole}, PACKED, FREE))(X, whole), expected)


def test_a_mask_of_no_known_length_is_an_error(path):
    nodes, feed = [node("ms.Attention", "x w b mask", num_heads=2)], {"x": X, "mask": np.int32([5, 2, 4, 1])}
    with pytest.raises(ValueError, match="ends and starts"):
        load(write_nodes(path, nodes, feed, PACKED, FREE | {"mask": ["count"]}))(**feed)


@pytest.mark.parametrize("is_stored", [True, False])
def test_attention_with_a_bias_and_wider_values(is_stored, path):
    packed = {"w": normal(8, 20) / 3, "b": normal(20)}
    feed = {"x": X, "mask": PADDING, "added": normal(1, 2, 5, 5)} | ({} if is_stored else packed)
    nodes = [node("ms.Attention", "x w b mask - added", num_heads=2, qkv_hidden_sizes=[4, 4, 12])]
    assert_as_in_onnxruntime(write_nodes(path, nodes, feed, packed if is_stored else {}), feed)


@pytest.mark.parametrize(
    ("inputs", "keys", "options"),
    [
        ("x k v", (3, 7, 8), {"scale": 0.2}),
        ("x k v b ends added", (3, 7, 8), {}),
        ("x k v b mask", (3, 5, 8), {"unidirectional": 1}),
        ("x k v b", (3, 2, 7, 4), {}),
    ],
)
def test_multi_head_attention(inputs, keys, options, path):
    given = {"x": X, "k": normal(*keys), "v": normal(*keys, seed=1), "mask": PADDING}
    given |= {"ends": np.int32([7, 1, 3]), "added": normal(3, 2, 5, 7)}
    feed = {name: given[name] for name in inputs.split() if name != "b"}
    nodes = [node("ms.MultiHeadAttention", inputs, num_heads=2, **options)]
    assert_as_in_onnxruntime(write_nodes(path, nodes, feed, {"b": PACKED["b"]}, FREE), feed)


def test_multi_head_attentions_bias_joins_the_products(path):
    stored = {name: normal(8, 8, seed=seed) / 3 for seed, name in enumerate(("wq", "wk", "wv"))} | {
        "b": PACKED["b"]
    }
    nodes = [node("MatMul", f"x w{part}", part) for part in "qkv"]
    nodes.append(node("ms.MultiHeadAttention", "q k v b", num_heads=4))
    model = assert_as_in_onnxruntime(write_nodes(path, nodes, {"x": X}, stored, FREE), {"x": X})
    assert [one.op.name for one in model.program().nodes].count("linear") == 3
    assert len(model.parameters()) == 6


@pytest.mark.parametrize(
    "inputs",
    ["ids kinds words places types gamma beta mask", "ids - words places - gamma beta - positions"],
)
def test_embeddings(inputs, path):
    tables = {"words": normal(20, 8), "places": normal(9, 8), "types": normal(2, 8)} | VECTORS
    given = {"ids": np.int32(abs(X[..., 0]) * 5), "kinds": 1 - PADDING, "mask": PADDING}
    feed = {
        name: one
        for name, one in (given | {"positions": np.int32([[8, 1, 2, 0, 3]])}).items()
        if name in inputs
    }
    nodes = [node("ms.EmbedLayerNormalization", inputs, "y y_index y_sum")]
    assert_as_in_onnxruntime(write_nodes(path, nodes, feed, tables, {"ids": ("batch", "length")}), feed)


SIMPLE = [
    node("ms.SkipLayerNormalization", "x skip gamma beta bias", "y - - y_sum", epsilon=0.1),
    node("ms.SkipLayerNormalization", "x table gamma"),
    node("ms.SkipSimplifiedLayerNormalization", "x skip gamma bias", "y - - y_sum"),
    node("SimplifiedLayerNormalization", "x gamma", epsilon=0.1),
    node("LayerNormalization", "x gamma beta", "y y_mean y_inverse"),
    node("LayerNormalization", "x table", axis=1),
    node("Softmax", "x", axis=1),
    node("ms.Gelu", "x"),
    node("ms.BiasGelu", "x bias"),
    node("ms.FastGelu", "x"),
    node("ms.FastGelu", "x bias"),
    node("ms.QuickGelu", "x"),
    node("ms.QuickGelu", "x", alpha=0.5),
    node("ms.FusedMatMul", "x table", alpha=0.5, transB=1),
    node("ms.FusedMatMul", "x skip", transA=1),
    node("ms.FusedMatMul", "x skip", transB=1, transBatchA=1, transBatchB=1),
    node("ms.FusedMatMul", "x skip", transA=1, transBatchA=1, transBatchB=1),
    node("ms.FusedGemm", "rows table", transB=1, alpha=2.0, activation="Relu"),
    node("ms.FusedGemm", "rows square bias", activation="LeakyRelu", activation_alpha=0.3),
    node("ms.FusedConv", "image filters bias", activation="Relu", pads=[1, 1, 1, 1]),
    node("ms.FusedConv", "image filters", activation="Clip", activation_params=[-1.0, 2.0], strides=[2, 1]),
    node(
        "ms.FusedConv",
        "image filters - image",
        activation="HardSigmoid",
        activation_params=[0.1, 0.4],
        pads=[1] * 4,
    ),
]


@pytest.mark.parametrize("fused", SIMPLE, ids=lambda one: one.op_type)
def test_each_agrees_in_an_old_opset(fused, path):
    given = {"x": X, "skip": normal(3, 5, 8, seed=1), "rows": normal(4, 8), "image": normal(2, 8, 5, 4)}
    stored = VECTORS | {"table": normal(5, 8), "square": normal(8, 8), "filters": normal(8, 8, 3, 3) / 8}
    feed = {name: one for name, one in given.items() if name in fused.input}
    assert_as_in_onnxruntime(write_nodes(path, [fused], feed, stored, {"x": ["batch"]}, opset=11), feed)


def test_one_error_names_all_that_is_refused(path):
    nodes = [
        node("ms.Attention", "x w b - x", "a", num_heads=2),
        node("ms.Attention", "x w b", "c y_present", num_heads=2),
        node("ms.Attention", "x w b", "d", num_heads=2, do_rotary=1),
        node("ms.Attention", "x w b", "e", num_heads=2, window=3),
        node("ms.MultiHeadAttention", "x", "f", num_heads=2),
        node("ms.SkipLayerNormalization", "x x gamma", "g y_mean"),
        node("ms.BiasGelu", "x bias", "h", fast=1),
        node("ms.Gelu", "x bias", "i"),
        node("ms.FusedGemm", "x w", "j", activation="ScaledTanh"),
        node("ms.QLinearAdd", "x x x x x x x", "k", axis=1),
        node("ms.GroupQueryAttention", "x"),
    ]
    with pytest.raises(UnsupportedModelError) as caught:
        load(write_nodes(path, nodes, {"x": X}, PACKED | VECTORS))
    assert [line.strip().removeprefix("com.microsoft.") for line in str(caught.value).splitlines()[1:-1]] == [
        "Attention with past",
        "Attention with the output 'y_present'",
        "Attention with do_rotary",
        "Attention with the attribute window",
        "MultiHeadAttention with packed keys and values",
        "SkipLayerNormalization with the output 'y_mean'",
        "BiasGelu with the attribute fast",
        "Gelu with more than 1 input",
        "FusedGemm with the activation ScaledTanh",
        "QLinearAdd with the attribute axis",
        "GroupQueryAttention",
    ]


def test_a_malformed_node_is_named(path):
    nodes = [node("ms.Attention", "x w b", num_heads=2, qkv_hidden_sizes=[4, 4, 4])]
    with pytest.raises(
        ValueError, match=r"model\.onnx cannot be loaded: com\.microsoft\.Attention fails.*\[8, 24\]"
    ):
        load(write_nodes(path, nodes, {"x": X}, PACKED))


def test_packed_weights_become_parameters_that_prune_and_run_on_fused_kernels(tmp_path):
    mixed = "/layer.0/attention/Reshape_output_0"
    nodes = [
        node("ms.Attention", "x w b mask", mixed, num_heads=2),
        node("MatMul", f"{mixed} dense", "product"),
        node("ms.SkipLayerNormalization", "product x gamma beta bias"),
    ]
    feed, stored = {"x": X, "mask": PADDING}, PACKED | VECTORS | {"dense": normal(8, 8)}
    path = write_nodes(tmp_path / "model.onnx", nodes, feed, stored, FREE | {"mask": FREE["x"]})
    model = assert_as_in_onnxruntime(path, feed)
    parts = [
        f"layer.0.attention.{part}.{kind}"
        for part in ("query", "key", "value")
        for kind in ("weight", "bias")
    ]
    assert dict(model.named_parameters()).keys() == {*parts, *VECTORS, "dense"}
    assert (kernels_of(model).count("attention"), kernels_of(model).count("dense product")) == (1, 4)
    oarlock.incubate.asp.prune_model(model)
    assert [most_in_a_group(model.state_dict()[name]) for name in parts[::2]] == [2, 2, 2]


@pytest.mark.parametrize("name", ["bert-script", "vit-dynamo", "resnet-script"])
def test_a_session_saved_at_the_extended_level_keeps_its_parameters(name, path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path)
    onnxruntime.InferenceSession(exported(name), options)
    assert any(one.domain == "com.microsoft" for one in onnx.load(path).graph.node)
    model, original = assert_as_in_onnxruntime(path, feed_for(name, 3)), load(exported(name))
    matrices = [sum(one.size for one in each.parameters() if one.ndim > 1) for each in (model, original)]
    assert matrices[0] == matrices[1]


def test_packed_weights_may_be_external_shared_and_read_in_a_branch(path):
    inner = [node("ms.Attention", "h w b", "inner", num_heads=2)]
    branch = onnx.helper.make_graph(inner, "branch", [], [onnx.ValueInfoProto(name="inner")])
    nodes = [
        node("ms.Attention", "x w b", "h", num_heads=2),
        node("If", "on", then_branch=branch, else_branch=branch),
    ]
    write_nodes(path, nodes, {"x": X}, PACKED | {"on": np.array(True)}, FREE)
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="weights.data", size_threshold=64)
    model = assert_as_in_onnxruntime(path, {"x": X})
    assert sum(one.size for one in model.parameters()) == 8 * 24 + 24
    assert model(X[:0]).shape == [0, 5, 8]
