"""What a job is asked to do."""

from __future__ import annotations

import math
from numbers import Real
from typing import TYPE_CHECKING, Any

import attrs

from oarlock_hub.samples import Columns

if TYPE_CHECKING:
    from collections.abc import Sequence
    from pathlib import Path

    from oarlock_hookspecs import DriftMetric, ModelSource

DROP_IN_BUDGET, USUAL_MINUTES = 0.01, 10.0
SLACK = 1.5  # how many times the budget the drift may be on new data


@attrs.frozen(kw_only=True)
class Options:
    """What becomes of the weights. They are only `pruned`, or get the `recipe`, or else are searched."""

    algorithm: str
    pruned: bool = False
    recipe: str | None = None
    pattern: tuple[int, int] = (2, 4)
    paired: bool = False
    exclude: Sequence[str] = ()
    prune_output_layer: bool = False
    prune_embedding_copies: bool = False
    permute: bool = False

    @property
    def searches(self) -> bool:
        return not self.pruned and self.recipe is None


def _positive(job: object, field: attrs.Attribute[Any], number: object) -> None:
    if number is not None and not (isinstance(number, Real) and 0 < float(number) < math.inf):
        raise ValueError(f"the {field.name} must be a number above 0, not {number!r}")


@attrs.frozen(kw_only=True)
class Job:
    """`calibration` and `held_out` are each a path, an array, a dict of arrays, or texts or images."""

    source: ModelSource
    output: Path | None
    writes_folder: bool = False
    columns: Columns = attrs.field(factory=Columns)
    calibration: object
    held_out: object
    mask_input: str | bool
    options: Options
    metric: DriftMetric | None = None
    budget: float | None = attrs.field(default=None, validator=_positive)
    minutes: float | None = attrs.field(default=None, validator=_positive)
    with_peers: bool = False

    @property
    def writes_qdq(self) -> bool:
        is_onnx = self.output is not None and self.output.suffix == ".onnx" and not self.writes_folder
        return is_onnx and not self.options.pruned

    @property
    def needs_labels(self) -> bool:
        return bool(getattr(self.metric, "needs_labels", False))

    def with_defaults(self) -> Job:
        """A search always has a budget and a time limit. This also refuses what cannot go together."""
        searches = self.options.searches
        if self.calibration is None and (searches or self.minutes):
            work = "the search" if searches else "recovery"
            raise ValueError(f"{work} needs calibration samples; give some, or only a recipe such as int8")
        if self.calibration is None and self.held_out is None and (self.budget or self.metric):
            raise ValueError("a budget or a metric needs samples; give calibration or held-out ones")
        if self.writes_qdq and (searches or self.minutes):
            raise ValueError(
                "the search and recovery are for oarlock's own kernels; write an .oarlock file, or give "
                "only a recipe such as int8 for QDQ"
            )
        if not searches:
            return self
        if self.budget is None and self.metric is not None and self.needs_labels:
            raise ValueError(f"say how much {self.metric.title} you can afford, as the budget")
        return attrs.evolve(self, budget=self.budget or DROP_IN_BUDGET, minutes=self.minutes or USUAL_MINUTES)
