"""The onnx package's own cases for single ops: each passes or is refused by name, and none is wrong."""

import collections
import re
import warnings

import numpy as np
import onnx
import pytest
from oarlock.onnx import UnsupportedModelError
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases

import oarlock

pytestmark = pytest.mark.slow

CLAIMED = [op for op in oarlock.onnx.supported_ops() if "." not in op]  # other domains have no cases


@pytest.fixture(scope="module")
def cases_by_op():
    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases()
    by_op = collections.defaultdict(list)
    for case in cases:
        # A case of several nodes is a function's expansion, and is filed under its last op.
        by_op[case.model.graph.node[-1].op_type].append(case)
    return by_op


def as_array(item):
    return numpy_helper.to_array(item) if isinstance(item, onnx.TensorProto) else item


def refusal_of(case, path, stored=False):
    """Checks the case. With `stored`, inputs after the first are initializers, as in an exported model."""
    inputs, expected = (list(map(as_array, side)) for side in case.data_sets[0])
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    for value, array in (
        list(zip(model.graph.input, inputs, strict=True))[stored and kept_inputs(case) :] * stored
    ):
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), value.name))
    onnx.save(model, path)
    try:
        layer = oarlock.onnx.load(path)
    except UnsupportedModelError as error:
        # Upsample is what Resize was called before opset 10.
        named = re.findall(r"\n  (?:[\w.]+\.)?(\w+)", str(error))
        if not (any(name in f"{model} Resize" for name in named) or "the dtype" in str(error)):
            raise
        return str(error)
    with np.errstate(all="ignore"):
        results = layer(*inputs[: len(layer.input_spec)])
    for result, wanted in zip(results if isinstance(results, tuple) else [results], expected, strict=True):
        assert (result.dtype, tuple(result.shape)) == (wanted.dtype, wanted.shape), case.name
        got, narrow = result.numpy(), wanted.dtype.name in ("float16", "bfloat16")
        if any(re.match("Bernoulli|Random", node.op_type) for node in model.graph.node):
            assert set(got.flat) <= {0, 1}, case.name  # each is a Bernoulli trial, and expects one draw of it
        elif wanted.dtype.kind in "biu":
            np.testing.assert_array_equal(got, wanted, case.name)
        else:  # onnx's own runner allows bfloat16 two units in the last place
            rtol = 2**-6 if wanted.dtype.name == "bfloat16" else 2e-3 if narrow else case.rtol
            np.testing.assert_allclose(
                got.astype(float), wanted.astype(float), rtol, case.atol, err_msg=case.name
            )
    return None


def kept_inputs(case):
    return 0 if case.model.graph.node[0].op_type in ("ConstantOfShape", "If", "Range") else 1


# What may be refused of a claimed op. Anything else would be a gap in the claim.
LIMITS = re.compile(
    "the dtype|not a tensor|3 spatial axes|MaxPool with more than 1 output|training_mode|the reduction|"
    "Attention with|[qQ]uantizeLinear with the attribute (block_size|output_dtype|saturate)"
)


# The package has no case of a Random op alone.
@pytest.mark.parametrize("op", [op for op in [*CLAIMED, "Upsample"] if not op.startswith("Random")])
def test_each_case_of_a_claimed_op_passes_or_is_refused_by_name(op, cases_by_op, tmp_path, monkeypatch):
    passed = 0
    for case in cases_by_op[op]:
        if len(case.model.graph.node) > 1:
            continue
        refusal = refusal_of(case, tmp_path / "case.onnx")
        if refusal and re.search("on the data|when the model runs", refusal):
            refusal = refusal_of(case, tmp_path / "case.onnx", stored=True)
        assert refusal is None or LIMITS.search(refusal) or op == "If", f"{case.name}: {refusal}"
        passed += refusal is None
    assert passed, f"no case of {op} ran"


def test_no_function_expansion_is_wrong(cases_by_op, tmp_path):
    expansions = [case for cases in cases_by_op.values() for case in cases if len(case.model.graph.node) > 1]
    # These expect the fused op's precision, which the expansion's own Log of a rounded sum cannot give.
    expansions = [case for case in expansions if "small_log_probability" not in case.name]
    refusals = [refusal_of(case, tmp_path / "case.onnx") for case in expansions]
    assert refusals.count(None) > 100


def test_the_cases_of_other_ops_are_refused(cases_by_op, tmp_path):
    for op in cases_by_op.keys() - {*CLAIMED, "Scatter", "Upsample"}:  # which later opsets have renamed
        assert refusal_of(cases_by_op[op][0], tmp_path / "case.onnx")
