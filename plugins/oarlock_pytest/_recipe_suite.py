"""The conformance suite for a recipe, through `oarlock.compress`."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pytest

import oarlock
from oarlock import nn, static
from oarlock.extension.plugins import offers
from oarlock.testing import assert_close
from oarlock_compress.api import compress
from oarlock_pytest._suite import Suite, normal

if TYPE_CHECKING:
    from pathlib import Path

    from numpy.typing import NDArray

    from oarlock.jit import TranslatedLayer
    from oarlock_hookspecs import CompressedLayer, FloatLayer, Recipe

_SPY = "under test"


class _Spy:
    """The recipe under another name, with what it has made."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe, self.prunes = recipe, recipe.prunes
        self.made: list[CompressedLayer | None] = []

    def fit(self, layer: FloatLayer, /) -> CompressedLayer | None:
        self.made.append(self._recipe.fit(layer))
        return self.made[-1]

    @oarlock.hookimpl
    def oarlock_recipes(self) -> dict[str, Recipe]:
        return {_SPY: self}


@pytest.mark.filterwarnings("ignore:this pruned model runs on NumPy")
class RecipeSuite(Suite):
    """Inherit this in a test class, and set `recipe`. A layer that it declines skips its test.

    Attributes:
        recipe: What `--recipe` calls it.
        tolerance: The relative error of its ops against a float layer with its `weight()`.
    """

    recipe: ClassVar[str]
    tolerance: ClassVar[float] = 0.03

    def _compressed(
        self, layer: Any, x: NDArray[Any], calibrates: bool = True
    ) -> tuple[TranslatedLayer, NDArray[Any]]:
        """The model, and the weight that it says that it amounts to."""
        manager, spy = oarlock.get_plugin_manager(), _Spy(offers("oarlock_recipes")[self.recipe])
        spec, options = (
            [static.InputSpec([None, *x.shape[1:]])],
            {"prune_output_layer": True} if spy.prunes else {},
        )
        manager.register(spy)
        try:
            model = compress(layer, x if calibrates else None, recipe=_SPY, input_spec=spec, **options)  # type: ignore[arg-type]
        except ValueError:
            if spy.made != [None]:
                raise
        finally:
            manager.unregister(spy)
        if (form := spy.made[0]) is None:
            pytest.skip(f"{self.recipe} does not suit this layer")
        return model, np.asarray(form.weight())

    def _check(self, layer: Any, x: NDArray[Any], calibrates: bool = True) -> None:
        layer.bias.set_value(normal(*layer.bias.shape))
        model, weight = self._compressed(layer, x, calibrates)
        assert weight.dtype == "float32"
        twin = copy.deepcopy(layer)
        twin.weight.set_value(weight)
        result, expected = model(x).numpy(), twin(oarlock.to_tensor(x)).numpy()
        assert np.linalg.norm(result - expected) <= self.tolerance * np.linalg.norm(expected)

    @pytest.mark.parametrize("calibrates", [True, False])
    @pytest.mark.parametrize(("inputs", "outputs"), [(64, 32), (37, 19), (32, 1)])
    def test_a_product_computes_what_its_weight_says(
        self, inputs: int, outputs: int, calibrates: bool
    ) -> None:
        self._check(nn.Linear(inputs, outputs), normal(64, 3, inputs), calibrates)

    @pytest.mark.parametrize("geometry", [(1, 1, 0, 1), (3, 1, 1, 1), (3, 2, 1, 1), ((1, 3), 1, (0, 2), 2)])
    def test_a_convolution_does_too(self, geometry: tuple[Any, ...]) -> None:
        self._check(nn.Conv2D(10, 6, *geometry), normal(16, 10, 7, 7))

    def test_a_weight_of_zeros_and_an_input_that_is_never_used(self) -> None:
        layer, x = nn.Linear(16, 8, nn.initializer.Constant(0)), normal(64, 16)
        x[:, 3] = 0
        self._check(layer, x)

    def test_it_is_closer_to_the_layer_than_zeros_are(self) -> None:
        layer, x = nn.Linear(64, 64), normal(512, 64)
        before = layer.weight.numpy()
        _, weight = self._compressed(layer, x)
        np.testing.assert_array_equal(layer.weight.numpy(), before, "the original must stay as it is")
        assert np.linalg.norm(weight - before) < np.linalg.norm(before)

    def test_a_result_does_not_depend_on_its_batch_mates(self) -> None:
        model, _ = self._compressed(nn.Linear(32, 16), x := normal(64, 32))
        assert_close(model(np.concatenate([x[:1], 100 * x[1:5]]))[:1], model(x[:1]))

    def test_fitting_twice_gives_one_result(self) -> None:
        layer, x = nn.Linear(32, 16), normal(64, 32)
        np.testing.assert_array_equal(self._compressed(layer, x)[1], self._compressed(layer, x)[1])

    def test_the_model_outlasts_saving_and_loading(self, tmp_path: Path) -> None:
        model, _ = self._compressed(nn.Linear(32, 16), x := normal(64, 32))
        oarlock.jit.save(model, tmp_path / "model")
        assert_close(oarlock.jit.load(tmp_path / "model")(x), model(x))

    def test_a_recovered_weight_keeps_its_zeros_and_its_values(self) -> None:
        if not offers("oarlock_recipes")[self.recipe].prunes:
            pytest.skip(f"{self.recipe} prunes nothing")
        _, weight = self._compressed(layer := nn.Linear(64, 32), x := normal(128, 64))
        assert not weight.all(), "a recipe that prunes must leave zeros, which recovery holds"
        layer.weight.set_value(trained := weight * (1 + normal(64, 32) / 4))
        _, again = self._compressed(layer, x, calibrates=False)
        assert not again[weight == 0].any()
        assert np.linalg.norm(again - trained) <= self.tolerance * np.linalg.norm(trained)
