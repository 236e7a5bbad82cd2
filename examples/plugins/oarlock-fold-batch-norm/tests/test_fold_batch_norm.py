import pytest

import oarlock
from oarlock import nn
from oarlock.testing import assert_close, assert_sparse

pytestmark = [
    pytest.mark.usefixtures("oarlock_plugins"),
    pytest.mark.filterwarnings("ignore:this pruned model runs on NumPy"),
]


class Block(nn.Layer):
    def __init__(self, wiring, bias=True):
        super().__init__()
        self.norm, self.convolution = nn.BatchNorm2D(8), nn.Conv2D(8, 8, 3, padding=1, bias_attr=bias)
        self.wiring = wiring
        for parameter in self.parameters():
            parameter.set_value(oarlock.uniform(parameter.shape, min=0.2, max=1))

    def forward(self, x):
        return self.wiring(self.convolution, self.norm, x)


def residual(convolution, norm, x):
    return norm(convolution(x)) + x


def saved(model, folder, **configs):
    """Checks that the file computes what the model does, and that the model is as it was."""
    x, before = oarlock.randn([2, 8, 5, 5]), {name: one.numpy() for name, one in model.state_dict().items()}
    expected = model.eval()(x)
    oarlock.jit.save(model, folder / "model", [x], **configs)
    assert_close([model.state_dict(), model(x)], [before, expected], rtol=0, atol=0)
    loaded = oarlock.jit.load(folder / "model")
    assert_close(loaded(x), expected, rtol=1e-4, atol=1e-3)
    return loaded


def norms_in(loaded):
    return [node.op.name for node in loaded.program().nodes].count("batch_norm")


@pytest.mark.parametrize("bias", [True, False])
def test_it_folds(bias, tmp_path):
    loaded = saved(nn.Sequential(Block(residual, bias), nn.Tanh(), Block(residual, bias)), tmp_path)
    assert norms_in(loaded) == 0
    assert not [name for name in loaded.state_dict() if "norm" in name]


@pytest.mark.parametrize(
    "wiring",
    [
        lambda convolution, norm, x: convolution(norm(x)),
        lambda convolution, norm, x: norm(convolution(x).tanh()),
        lambda convolution, norm, x: norm(y := convolution(x)) + y,
        lambda convolution, norm, x: norm(convolution(x)) + convolution(-x),
        lambda convolution, norm, x: norm(convolution(x)) + norm(x),
        lambda convolution, norm, x: norm(convolution(x) + x.reshape(x.shape)),
        lambda convolution, norm, x: norm(convolution(x)) * norm.weight.reshape([-1, 1, 1]),
        lambda convolution, norm, x: nn.functional.batch_norm(convolution(x), norm._mean, norm._variance),
    ],
)
@pytest.mark.parametrize("bias", [True, False])
def test_it_leaves_what_folding_would_change(wiring, bias, tmp_path):
    assert norms_in(saved(Block(wiring, bias), tmp_path)) > 0


def test_it_can_be_turned_off(tmp_path):
    assert norms_in(saved(Block(residual), tmp_path, fold_batch_norm=False)) == 1


def test_a_pruned_convolution_stays_pruned(tmp_path):
    oarlock.incubate.asp.prune_model(model := Block(residual))
    assert_sparse(saved(model, tmp_path))


def test_a_failed_save_leaves_the_model_as_it_was(tmp_path):
    model = Block(residual)
    before = [one.numpy() for one in model.parameters()]
    with pytest.raises(ValueError, match="misspelt"):
        oarlock.jit.save(model, tmp_path / "model", [oarlock.ones([1, 8, 5, 5])], misspelt=True)
    assert_close(model.parameters(), before, rtol=0, atol=0)
    assert "forward" not in vars(model.norm)
