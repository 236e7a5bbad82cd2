"""Which ops run in 16 bits (white), and which in float32 (black). The others follow their inputs."""

from __future__ import annotations

from typing import TYPE_CHECKING

import attrs

from oarlock.extension.ops import find_op

if TYPE_CHECKING:
    from collections.abc import Iterable

_CONVOLUTION = "conv2d conv2d_input_grad conv2d_weight_grad"
_INTERPOLATIONS = "nearest linear bilinear trilinear bicubic"
_ATTENTION = "attention oarlock.dropped_attention oarlock.attention_grad"
_WHITE = f"matmul linear {_ATTENTION} oarlock.conv2d_transpose {_CONVOLUTION}"
_BLACK = (
    "exp expm1 log log1p pow power square sum mean cumsum cumprod softmax log_softmax layer_norm batch_norm "
    "embedding quant.linear quant.conv2d oarlock.recurrence oarlock.recurrence_history "
    "oarlock.recurrence_grad oarlock.window_sums oarlock.bin_sums"
)

# Paddle's names, where they differ or stand for several of oarlock's ops.
_PADDLE_NAMES = {
    **dict.fromkeys(("matmul", "matmul_v2", "mul"), f"matmul linear {_ATTENTION}"),
    **dict.fromkeys(("lookup_table", "lookup_table_v2"), "embedding"),
    **dict.fromkeys(("softmax_with_cross_entropy", "cross_entropy"), "log_softmax"),
    **{f"reduce_{name}": name for name in ("sum", "mean", "max")},
    **{f"{mode}_interp{v}": "oarlock.resize" for mode in _INTERPOLATIONS.split() for v in ("", "_v2")},
    "attention": _ATTENTION,
    "conv2d": _CONVOLUTION,
    "conv2d_transpose": "oarlock.conv2d_transpose",
    "rnn": "oarlock.recurrence oarlock.recurrence_history oarlock.recurrence_grad",
    "linear_v2": "linear",
    "pool2d": "max_pool2d unfold oarlock.window_sums oarlock.bin_sums",
    "elementwise_add": "add",
    "elementwise_sub": "subtract",
    "elementwise_mul": "multiply",
    "elementwise_div": "divide",
}


def _op_names(given: Iterable[str] | None) -> frozenset[str]:
    listed = [given] if isinstance(given, str) else given or ()
    return frozenset(find_op(op).name for name in listed for op in _PADDLE_NAMES.get(name, name).split())


@attrs.frozen(init=False)
class OpLists:
    """The default lists, with more ops for either. Paddle's names for ops work too."""

    white: frozenset[str]
    black: frozenset[str]

    def __init__(
        self, custom_white_list: Iterable[str] | None = None, custom_black_list: Iterable[str] | None = None
    ) -> None:
        try:
            white, black = _op_names(custom_white_list), _op_names(custom_black_list)
        except LookupError as error:
            raise ValueError(
                f"a custom list must name ops, as a printed Program shows them: {error}"
            ) from None
        if both := white & black:
            raise ValueError(f"{sorted(both)} are in both custom lists; keep each in one")
        self.__attrs_init__(
            frozenset(_WHITE.split()) - black | white, frozenset(_BLACK.split()) - white | black
        )
