"""The shapes of the objects that plugins hand to oarlock."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

if TYPE_CHECKING:
    from pathlib import Path

    from numpy.typing import NDArray

    from oarlock import Tensor
    from oarlock.extension import Node, PlanLine, Segment, Storage, Value
    from oarlock.jit import TranslatedLayer

Array: TypeAlias = Any
"""A backend's own array type. Core passes these around, and reads only their `shape`."""

Kernel: TypeAlias = Callable[..., Any]
"""`kernel(*arrays, **attributes)` returns an array, or a list of them for an op with several results.

It never writes to its inputs (but for `assign_rows`), and returns memory shared with them only if the op
has the `view` trait.
"""

MaskAlgorithm: TypeAlias = Callable[..., Any]
"""Chooses the weights to keep in one matrix. `oarlock_mask_algorithms` gives its arguments and results."""


class Backend(Protocol):
    """A device, and the kernels that compute on it.

    It may also have `aliases`, the device's other names, and a method `synchronize()`, which returns when
    the work that its kernels have queued is done.
    """

    @property
    def name(self) -> str:
        """What a printed plan calls these kernels, such as "numpy"."""

    @property
    def device(self) -> str:
        """What `set_device` calls this device, such as "cpu"."""

    @property
    def kernels(self) -> Mapping[str, Kernel]:
        """Kernels by op name, read on first use. A composite op without one runs as its decomposition."""

    def from_numpy(self, array: NDArray[Any], /) -> Array:
        """Put a host array, which may be read-only or strided, on the device. They may share memory."""

    def to_numpy(self, array: Array, /) -> NDArray[Any]:
        """Bring an array to the host. The result may share its memory."""


class SegmentRunner(Protocol):
    """A compiled segment with its sizes filled in. Several threads may call it at once.

    It may also have a method `in_steps(inputs, state, after_step)`, which does the same and calls
    `after_step()` after each step that `describe` lists. Without one, a profile shows it as a whole.
    """

    def __call__(self, inputs: Sequence[Array], state: Mapping[Value, Storage], /) -> Sequence[Array]:
        """Compute the segment's outputs, in new memory, from its inputs and the scope's variables.

        `state` is the same object from call to call for as long as the scope's variables are the same.
        """


class CompiledSegment(Protocol):
    """What a `PlanCompiler` makes of a run of ops."""

    def bind(self, sizes: Mapping[str, int], constants: Mapping[Value, Array], /) -> SegmentRunner:
        """Specialise for one set of feed shapes; the plan keeps the result while those shapes recur."""

    def describe(self, state: Mapping[Value, Storage], /) -> Sequence[PlanLine]:
        """List the steps and their kernels. `state` lacks the variables that are not initialised yet."""


class PlanCompiler(Protocol):
    """Turns runs of ops into something faster than calling their kernels one by one.

    It may also have a method `is_worth_planning(op, inputs, results)`, which says from their specs whether
    an eager call of a built-in op should run as a plan. Without one, large products and convolutions do.
    """

    def supports(self, node: Node, /) -> bool:
        """Whether `node` may be part of a segment. The others run on the backend's kernels."""

    def compile(self, segment: Segment, /) -> CompiledSegment:
        """Compile consecutive supported nodes that have no Python hook between them."""


class Collective(Protocol):
    """Adds up tensors across the ranks of a job, without taking them off their devices."""

    def sum(self, tensor: Tensor, /) -> Tensor:
        """The sum of every rank's `tensor`, a float32 or float64 vector. All ranks make the same calls."""


class ParameterState(Protocol):
    """What a plugin keeps for a parameter, such as a mask, and how that goes into a checkpoint and back."""

    def export(self, parameter: Tensor, /) -> Mapping[str, Tensor]:
        """This parameter's entries by name; none if the plugin keeps nothing for it."""

    def restorer(self, parameter: Tensor, entries: Mapping[str, NDArray[Any]], /) -> Callable[[], None]:
        """Check `entries`, which may be empty, and change nothing. Calling the result applies them."""


class StartupStrategy(Protocol):
    """Gives a run's variables their first values."""

    def startup(self, context: Any, /) -> None:
        """Initialise or load the model that `context` describes, and set its status to "train_pass"."""


class Recipe(Protocol):
    """A form that `oarlock compress` can give to a product or a convolution."""

    @property
    def prunes(self) -> bool:
        """Whether it removes weights. If so it is spared what `prune` spares, and its layers recover."""

    def fit(self, layer: FloatLayer, /) -> CompressedLayer | None:
        """The layer in this form, or `None` if the form does not suit it."""


class FloatLayer(Protocol):
    """What a recipe is given."""

    @property
    def weight(self) -> NDArray[Any]:
        """In float32: `[inputs, outputs]`, or a convolution's `[outputs, channels, height, width]`."""

    @property
    def rows(self) -> NDArray[Any] | None:
        """Some of the vectors that it is applied to, as `[rows, inputs or channels]`, if there are any."""


class CompressedLayer(Protocol):
    """What a recipe makes. For the report, it may also name its `dtype` and its `pattern`."""

    def weight(self) -> NDArray[Any]:
        """The float32 weight that it amounts to."""

    def record(
        self, x: Tensor, bias: Tensor, variable: Callable[[str, NDArray[Any]], Tensor], /, **geometry: Any
    ) -> Tensor:
        """Apply it to a float32 `x` with oarlock's ops, and add `bias`.

        `variable(role, array)` stores an array in the model. A convolution has the `stride`, `dilation`
        and `padding` of the op `conv2d` as its `geometry`.
        """


class DriftMetric(Protocol):
    """How far one output of a model has drifted from the original's.

    It may also have `needs_labels`; `kind`, the kind of output that it takes this one to be; a method
    `refusal(output)`, which says why a sample's output does not suit it; and a method `interval(rows)`,
    which replaces the bootstrap.
    """

    @property
    def title(self) -> str:
        """What the drift is, for a sentence, such as "share of changed top choices"."""

    def compare(
        self, original: NDArray[Any], compressed: NDArray[Any], sample: Mapping[str, NDArray[Any]], /
    ) -> NDArray[Any]:
        """A row of numbers for one sample, from its outputs, its inputs and any "labels"."""

    def drift(self, rows: NDArray[Any], /) -> float:
        """From any number of rows. It is 0 if nothing changed, and more is worse."""


class ModelFormat(Protocol):
    """A kind of model file."""

    def load(self, path: Path) -> TranslatedLayer:
        """The model in `path`; see `oarlock.extension.translate`."""

    def save(self, layer: TranslatedLayer, path: Path) -> None:
        """Write exactly `path`, whole or not at all."""

    def stored_bytes(self, path: Path) -> int:
        """The size of `path`, with any other files that belong to it."""


class ModelSource(Protocol):
    """Where a model comes from.

    For `-o FOLDER` it also needs a method `as_folder()`. That gives another source for the same model, with a
    method `save(layer, path)`, which writes a changed one in the source's own form, whole or not at all.
    """

    @property
    def name(self) -> str:
        """What a report calls it."""

    @property
    def file(self) -> Path | None:
        """Once it is loaded, a model file with its weights, if there is one. Peers are timed on that."""

    def load(self) -> TranslatedLayer:
        """The model; see `oarlock.extension.translate`."""
