"""Models that other tools have quantized, against onnxruntime."""

import json
import logging
from types import SimpleNamespace

import numpy as np
import pytest
from click.testing import CliRunner
from oarlock.onnx import load

import oarlock
from helpers import assert_close, normal
from int8_helpers import relative_error
from oarlock._cli import main
from onnx_helpers import exported, feed_for, run_onnxruntime
from onnx_nodes import assert_as_in_onnxruntime, kernels_of, levels, node, results_of, write_nodes

GRIDS = {
    "s": np.float32(0.02113),
    "t": np.float32(0.03719),
    "u": np.float32(0.33),
    "fine": np.float32(1 / 256),
}
GRIDS["half"] = GRIDS["s"] / 2  # which makes ties
BY_COLUMN = abs(normal(6)) / 50 + 0.01


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def check(path, nodes, dtype="uint8", free=("batch",), **options):
    """Each node takes what it names."""
    given = {"x": normal(3, 5, 8), "rows": normal(4, 8), "image": normal(2, 4, 7, 6), "line": normal(2, 4, 9)}
    given |= {
        "a": levels(dtype, 3, 5, 8),
        "other": levels(dtype, 3, 5, 8, seed=1),
        "matrix": levels(dtype, 8, 8),
    }
    given |= {
        "stack": levels("int8", 3, 8, 4, bits=7),
        "pixels": levels(dtype, 2, 4, 7, 6),
        "hot": normal(3, 5, 8) > 0,
    }
    given |= {"last": levels(dtype, 2, 7, 6, 4), "ids": np.int64([[1, -1, 5], [0, 7, 2]])}
    stored = GRIDS | {"z": np.array(9, dtype), "low": np.array(np.iinfo(dtype).min, dtype), "w0": np.int8(0)}
    stored |= {
        "w": levels("int8", 8, 6, bits=7),
        "wt": levels("int8", 6, 8, bits=7),
        "wz": levels("int8", 6, bits=3),
    }
    stored |= {
        "ws": BY_COLUMN,
        "w0s": np.zeros(6, "int8"),
        "c": np.int32([-900, 4, 70, 0, 333, 12]),
        "bias": normal(6),
    }
    stored |= {
        "f": levels("int8", 6, 4, 3, 3, bits=7),
        "f1": levels("int8", 6, 4, 3, bits=7),
        "cs": BY_COLUMN * GRIDS["s"],
    }
    stored |= {"grouped": levels("int8", 6, 2, 3, 3, bits=7), "depthwise": levels("int8", 4, 1, 3, 3, bits=7)}
    stored |= {
        "real": normal(6, 8),
        "ks": abs(normal(8)) / 50,
        "kz": levels("int8", 8, bits=3),
        "row": levels(dtype, 8),
    }
    stored |= {"pads": np.int64([0, 0, 1, 0, 0, 0, 2, 1])}
    names = {name for one in nodes for name in one.input}
    feed, stored = ({name: one for name, one in side.items() if name in names} for side in (given, stored))
    return assert_as_in_onnxruntime(
        write_nodes(path, nodes, feed, stored, dict.fromkeys(feed, free)), feed, **options
    )


EXACT = [
    node("MatMulInteger", "a w z wz"),
    node("MatMulInteger", "a stack z"),
    node("MatMulInteger", "a w"),
    node("QLinearMatMul", "a s z w ws wz u z"),
    node("QLinearMatMul", "a s z stack t w0 u z"),
    node("ConvInteger", "pixels f z w0", pads=[1, 2, 0, 1], strides=[2, 1]),
    node("QLinearConv", "pixels s z f ws w0s u z c", auto_pad="SAME_UPPER", strides=[2, 2]),
    node("QLinearConv", "pixels s z grouped t w0 u z", group=2, dilations=[2, 1]),
    node("QLinearConv", "pixels s z depthwise t w0 u z", group=4, pads=[1] * 4),
    node("ms.QLinearConv", "last s z f ws w0s u z c", channels_last=1),
    node("ms.NhwcMaxPool", "last", kernel_shape=[3, 2], strides=[2, 2], pads=[1, 0, 1, 0]),
    node("ms.QGemm", "matrix s z wt ws w0s c u z", transB=1, alpha=0.5),
    node("ms.QGemm", "matrix s z w t w0", transA=1),
    node("ms.MatMulIntegerToFloat", "a w s ws z wz bias"),
    node("ms.DynamicQuantizeMatMul", "x w ws wz bias"),
    node("ms.DynamicQuantizeMatMul", "x w s"),
    node("ms.QLinearAdd", "a s z other half low s z"),
    node("ms.QuantizeLinear", "x s z"),
    node("ms.DequantizeLinear", "a s z"),
]
IN_FLOATS = [
    node("ms.QLinearAdd", "a s z other t low t z"),
    node("ms.QLinearAdd", "a s z row t z t z"),
    node("ms.QLinearMul", "a s z other t z u low"),
    node("ms.QLinearSigmoid", "a s z fine low"),
    node("ms.QLinearLeakyRelu", "a s z t z", alpha=0.2),
    node("ms.QLinearSoftmax", "a s z fine low", opset=13, axis=1),
    node("ms.QLinearSoftmax", "a s z fine low", opset=11, axis=1),
    node("ms.QLinearConcat", "t z a s z other t z", axis=1),
    node("ms.QLinearWhere", "hot a s z other t z t low"),
    node("ms.QLinearGlobalAveragePool", "pixels s z t z"),
    node("ms.QLinearGlobalAveragePool", "last s z t z", channels_last=1),
    node("ms.QLinearAveragePool", "pixels s z t z", kernel_shape=[3, 2], pads=[1, 0, 1, 1], strides=[2, 1]),
    node("ms.QLinearAveragePool", "last s z t z", kernel_shape=[2, 2], channels_last=1, count_include_pad=1),
]


@pytest.fixture(params=["numpy", pytest.param("native", marks=pytest.mark.slow)])
def either_engine(request, oarlock_plugins):
    if request.param == "numpy":
        oarlock_plugins.unregister(name="native")


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
@pytest.mark.parametrize("one", EXACT + IN_FLOATS, ids=lambda one: one.op_type)
def test_each_operator(one, dtype, path, either_engine):
    check(path, [one], dtype, off_by_one=0.01 * (one in IN_FLOATS))


def test_quantized_attention(path, either_engine):
    feed = {"a": levels("uint8", 3, 5, 8), "mask": np.int32([5, 2, 4])}
    stored = GRIDS | {"w": levels("int8", 8, 24, bits=7), "b": normal(24), "z": np.uint8(120)}
    stored |= {"ws": abs(normal(24)) / 99, "wz": levels("int8", 24, bits=3)}
    for inputs in ("a w b s ws mask z wz", "a w b fine fine"):
        nodes = [node("ms.QAttention", inputs, num_heads=2, unidirectional=int("mask" not in inputs))]
        assert_as_in_onnxruntime(write_nodes(path, nodes, feed, stored), feed)


def test_quantized_embeddings(path, either_engine):
    feed = {"ids": np.int32([[1, 9, 5], [0, 7, 2]]), "kinds": np.int32([[0, 0, 1], [0, 1, 1]])}
    shapes = {"words": (10, 8), "places": (4, 8), "types": (2, 8), "gamma": (8,), "beta": (8,)}
    stored = GRIDS | {name: levels("uint8", *shape, seed=len(name)) for name, shape in shapes.items()}
    inputs = "ids kinds words places types gamma beta kinds s t s fine fine z n z n z"
    nodes = [node("ms.QEmbedLayerNormalization", inputs, "y y_index")]
    write_nodes(path, nodes, feed, stored | {"z": np.uint8(120), "n": np.uint8(99)})
    assert assert_as_in_onnxruntime(path, feed).state_dict().keys() == {"words", "places", "types"}


def on_grid(name, result="d", grid="s z"):
    return [
        node("QuantizeLinear", f"{name} {grid}", f"{result}q"),
        node("DequantizeLinear", f"{result}q {grid}", result),
    ]


def weight(inputs, axis):
    return node("DequantizeLinear", inputs, "v", axis=axis)


BIAS = node("DequantizeLinear", "c cs", "b", axis=0)
QDQ = {
    "MatMul": [*on_grid("x"), weight("w ws wz", 1), node("MatMul", "d v")],
    "Gemm": [*on_grid("rows"), weight("wt ws w0s", 0), BIAS, node("Gemm", "d v b", transB=1)],
    "moved": [*on_grid("image"), node("Flatten", "d", "e", axis=3), weight("wt t", 0), node("MatMul", "e v")],
    "trained for it": [
        *on_grid("x"),
        node("QuantizeLinear", "real ws w0s", "r", axis=0),
        weight("r ws w0s", 0),
        node("Transpose", "v", "vt"),
        node("MatMul", "d vt"),
    ],
    "Conv": [*on_grid("image"), weight("f ws w0s", 0), BIAS, node("Conv", "d v b", pads=[1] * 4)],
    "Conv of a line": [*on_grid("line"), weight("f1 ws wz", 0), node("Conv", "d v", strides=[2])],
    "padded": [
        *on_grid("image", "e"),
        node("Pad", "e pads", "p"),
        *on_grid("p"),
        weight("f t w0", 0),
        node("Conv", "d v"),
    ],
}


@pytest.mark.parametrize("form", QDQ)
@pytest.mark.parametrize("dtype", ["uint8", pytest.param("int8", marks=pytest.mark.slow)])
def test_qdq_runs_on_the_int8_kernels(form, dtype, path):
    kernels = kernels_of(check(path, QDQ[form], dtype))
    assert sum("int8" in one for one in kernels) == 1
    assert not {"numpy", "copy"} & set(kernels)


@pytest.mark.parametrize(
    "nodes",
    [
        [*on_grid("x"), weight("w ks kz", 0), node("MatMul", "d v")],
        [*on_grid("image"), weight("depthwise t", 0), node("Conv", "d v", group=4)],
        [
            *on_grid("image", "e", "t z"),
            node("Pad", "e pads", "p"),
            *on_grid("p"),
            weight("f t", 0),
            node("Conv", "d v"),
        ],
        [weight("w ks kz", 0), node("Gather", "v ids")],
        [weight("w ws wz", 1), node("Gather", "v ids")],
        [weight("w t", 1), node("Gather", "v ids")],
    ],
    ids=["a scale for each input", "depthwise", "padded onto another grid", "rows", "columns", "table"],
)
def test_other_qdq_forms_keep_their_meaning(nodes, path, either_engine):
    program = check(path, nodes).plan().steps()
    dequantized = [
        one for step in program for one in step.nodes if one.outputs[0].spec == ((8, 6), "float32")
    ]
    assert nodes[-1].op_type != "Gather" or not dequantized


def test_dynamic_quantization_of_zeros_and_of_nothing(path, engine):
    nodes = [node("DynamicQuantizeLinear", "x", "y y_scale y_zero")]
    write_nodes(path, nodes, {"x": normal(2, 3)}, {}, {"x": ["batch"]})
    for x in (np.zeros((2, 3), "float32"), abs(normal(1, 3)), -abs(normal(4, 3))):
        assert_as_in_onnxruntime(path, {"x": x})
    assert load(path)(normal(0, 3))[0].shape == [0, 3]


def quantized(name, way, path):
    from onnxruntime import quantization as tools

    samples = iter([feed_for(name, 8, seed=seed) for seed in range(2)])
    reader, options = SimpleNamespace(get_next=lambda: next(samples, None)), {"reduce_range": True}
    logging.disable(logging.WARNING)
    try:
        if way == "dynamic":
            tools.quantize_dynamic(exported(name), path, weight_type=tools.QuantType.QUInt8, **options)
        else:
            options |= {"quant_format": tools.QuantFormat[way], "activation_type": tools.QuantType.QUInt8}
            tools.quantize_static(exported(name), path, reader, per_channel=True, **options)
    finally:
        logging.disable(logging.NOTSET)
    return path


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "way"),
    [
        pytest.param(name, way, marks=[] if (name, way) == ("resnet-script", "QDQ") else pytest.mark.slow)
        for name in ("bert-script", "resnet-script")
        for way in ("dynamic", "QDQ", "QOperator")
    ],
)
def test_onnxruntimes_files_run_save_export_and_show(name, way, path):
    model, small = load(quantized(name, way, path)), path.with_suffix(".oarlock")
    feeds = [feed_for(name, batch, 7 + batch, seed=9) for batch in (1, 2, 5)]
    results = [results_of(model, feed)[0] for feed in feeds]
    oarlock.jit.save(model, small)
    oarlock.onnx.export(model, again := path.with_stem("again"))
    saved, rounding, apart = oarlock.jit.load(small), [], []
    for feed, result in zip(feeds, results, strict=True):
        (expected,) = run_onnxruntime(path, feed)
        rounding.append(relative_error(expected, run_onnxruntime(exported(name), feed)[0]))
        apart += [relative_error(one, expected) for one in (result, run_onnxruntime(again, feed)[0])]
        np.testing.assert_array_equal(saved(**feed).numpy(), result)
        assert_close(load(again)(**feed), result)
    assert max(apart) < max(rounding) / 2
    assert np.median(apart) < 1e-5  # a level can flip where floats differ in their last bit

    floats = {path: one for path, one in load(exported(name)).named_parameters() if one.ndim > 1}
    sizes = ["--size", "sequence=9"] * name.startswith("bert")
    for file in (path, small):
        facts = json.loads(CliRunner().invoke(main, ["inspect", str(file), "--json"]).stdout)
        assert {one["name"].removesuffix("_Transposed") for one in facts["weights"]} == floats.keys()
        assert {one["dtype"] for one in facts["weights"]} <= {"int8", "uint8"}
        products = [one for one in facts["weights"] if "embeddings" not in one["name"]]
        assert all("native dense int8" in one["kernel"] for one in products)
        assert (
            "median latency"
            in CliRunner().invoke(main, ["bench", str(file), "--seconds", "0", *sizes]).stdout
        )
        for command in (["prune"], ["compress", "--recipe", "int8"]):
            refusal = CliRunner().invoke(
                main, [*command, str(file), "-o", str(path.with_name("out.oarlock"))]
            )
            assert "Start from the original model" in refusal.output


def test_a_weight_that_is_also_an_input_may_be_fed(path):
    feed = {"a": levels("uint8", 3, 8), "w": levels("int8", 8, 6)}
    model = load(write_nodes(path, [node("MatMulInteger", "a w")], feed, {"w": feed["w"][::-1]}))
    np.testing.assert_array_equal(model(**feed).numpy(), feed["a"].astype(int) @ feed["w"])
    np.testing.assert_array_equal(model(feed["a"]).numpy(), feed["a"].astype(int) @ feed["w"][::-1])
