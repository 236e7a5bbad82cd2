"""Scripts that mix real Paddle's objects with oarlock's."""

import re

import pytest

import oarlock
from helpers import python
from mixing_cases import MIXED, REFUSED, check_what_still_works, run

pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("ignore")]


@pytest.mark.parametrize("line", REFUSED)
def test_a_mix_is_refused(line, paddle):
    with pytest.raises(TypeError, match=MIXED):
        run(line, paddle)


def test_explicit_conversions_and_plain_datasets_work(paddle):
    check_what_still_works(paddle)
    theirs, ours = paddle.nn.Linear(3, 2), oarlock.nn.Linear(3, 2)
    ours.set_state_dict(theirs.state_dict())
    assert ours.weight.tolist() == theirs.weight.tolist()


@pytest.mark.parametrize(
    "script",
    [
        "import paddle.nn as nn; nn.Linear(3, 2)(paddle.ones([1, 3]))",
        "import paddle.nn.functional as F; F.cross_entropy(paddle.ones([1, 3]), paddle.to_tensor([0]))",
        "from paddle import matmul; matmul(paddle.nn.Linear(3, 3).weight, paddle.ones([3, 3]))",
        "from paddle.static import InputSpec; paddle.jit.save(paddle.nn.ReLU(), 'model', [InputSpec([3])])",
        "from paddle.io import DataLoader; paddle.nn.ReLU()(next(iter(DataLoader(np.ones((2, 3))))))",
    ],
)
def test_one_import_is_left_unchanged(script, paddle, tmp_path):
    result = python(f"import numpy as np, oarlock as paddle; {script}", check=False, cwd=tmp_path)
    assert result.returncode
    assert re.search(MIXED, result.stderr), result.stderr
