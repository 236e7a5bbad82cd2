"""Layers that hold other layers."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Self

from oarlock.extension import Layer

if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator


class LayerList(Layer):
    """A list of layers, whose parameters belong to the layer that holds it."""

    def __init__(self, sublayers: Iterable[Layer] | None = None) -> None:
        super().__init__()
        for layer in sublayers or ():
            self.append(layer)

    def append(self, sublayer: Layer) -> Self:
        self.add_sublayer(str(len(self)), sublayer)
        return self

    def __len__(self) -> int:
        return len(list(self.children()))

    def __iter__(self) -> Iterator[Any]:
        return self.children()

    def __getitem__(self, key: int | slice | str) -> Any:
        if isinstance(key, str):
            return dict(self.named_children())[key]
        found = list(self.children())[key]
        return self._holding(found) if isinstance(found, list) else found

    def _holding(self, layers: list[Layer]) -> LayerList:
        return LayerList(layers)


class Sequential(LayerList):
    """Layers, or `(name, layer)` pairs, each applied to the result of the one before."""

    def __init__(self, *layers: Layer | tuple[str, Layer]) -> None:
        super().__init__()
        for index, item in enumerate(layers):
            name, layer = item if isinstance(item, tuple) else (str(index), item)
            if hasattr(self, name):
                raise ValueError(f"the name {name!r} is taken in this Sequential; choose another")
            self.add_sublayer(name, layer)

    def forward(self, input: Any) -> Any:
        for layer in self.children():
            input = layer(input)
        return input

    def _holding(self, layers: list[Layer]) -> LayerList:
        return Sequential(*layers)
