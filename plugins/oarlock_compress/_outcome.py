"""What `oarlock prune` or `compress` found. As JSON, this is what `--json` prints."""

from __future__ import annotations

import math
from typing import Any

import attrs


@attrs.frozen
class WeightRow:
    """
    Attributes:
        error: The reconstruction error ‖X(Ŵ - W)‖ / ‖XW‖ or, without samples, ‖Ŵ - W‖ / ‖W‖.
        skipped: Why it was left as it was.
        note: How it came to be in its form, if that is not as the recipe asks.
    """

    name: str
    shape: list[int]
    dtype: str
    pattern: str | None
    mask_algo: str | None
    error: float | None
    kernel: str | None
    skipped: str | None
    note: str | None = None
    recipe: str | None = None


@attrs.frozen
class Timing:
    """One runner's calls, in seconds."""

    runner: str
    mean: float
    median: float
    percentile_99: float
    calls: int


@attrs.frozen
class Latency:
    """
    Attributes:
        inputs: The shapes of the median call. `shapes` counts the different ones.
        seconds_before: The mean, as is `seconds_after`.
        timings: The original's, the written model's, and then any peer's.
    """

    inputs: dict[str, list[int]]
    shapes: int
    seconds_before: float
    seconds_after: float
    timings: list[Timing]


@attrs.frozen
class Figure:
    """A measure of quality, with its 95% interval from `low` to `high`, or with a `bound` in words."""

    name: str
    value: float
    low: float | None
    high: float | None
    samples: int
    unit: str
    bound: str | None = None

    def text(self, number: float | None) -> str:
        if number is None or not math.isfinite(number):
            return "none"
        if self.unit == "%":
            return f"{number:.2%}"
        return f"{number:.2f}" if self.unit == "points" or abs(number) >= 10 else f"{number:.4f}"

    @property
    def interval(self) -> str:
        return self.bound or f"{self.text(self.low)} to {self.text(self.high)}"

    def __str__(self) -> str:
        points = " points" * (self.unit == "points")
        basis = f"95% interval {self.interval}, on {self.samples:,} held-out samples"
        return f"{self.text(self.value)}{points} ({basis})"


@attrs.frozen
class Agreement:
    """For one output, on held-out samples. A figure is `None` where it has no meaning.

    Attributes:
        kind: What it was taken to be: "choices", "tokens", "embedding" or "values".
        same_top_choice: Top-1 agreement: the fraction of rows with the same argmax, or of equal integers.
    """

    output: str
    kind: str
    relative_error: float | None
    same_top_choice: float | None
    sample_errors: list[float]
    figures: list[Figure]


@attrs.frozen
class Point:
    """A model that the search tried. Its drift is that on the validation samples."""

    speedup: float
    drift: float
    is_recovered: bool


@attrs.frozen(kw_only=True)
class Outcome:
    """`mask_algo` names the methods that the weights got, which their rows tell apart."""

    verdict: str = ""
    model: str
    output: str
    recipe: str | None
    keep: str | None
    mask_algo: str
    permuted: bool
    mask_input: str | None
    budget: float | None
    drift: Figure | None
    speedup: float | None
    calibration_samples: int
    validation_samples: int
    held_out_samples: int
    weights: list[WeightRow]
    bytes_before: int | None
    bytes_after: int | None
    latency: list[Latency]
    agreement: list[Agreement]
    tried: list[Point]
    notes: list[str]
    seconds: float

    def as_json(self) -> dict[str, Any]:
        """JSON has no NaN and no infinity, so they become `None`."""

        def finite(owner: object, field: object, value: object) -> object:
            return None if isinstance(value, float) and not math.isfinite(value) else value

        return attrs.asdict(self, value_serializer=finite)

    def __str__(self) -> str:
        return self.verdict
