"""One description of a GEMM: operand types and instruction set choose its tiles, packing and microkernels.

`int8_config` has the integer GEMM.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, NamedTuple

import attrs

from oarlock_native._kernels import bfloat16_amx
from oarlock_native._kernels.dense_gemm import BLOCK_FLOATS, MAX_KC, AForm, dense_gemm
from oarlock_native._kernels.int8_layout import Dot, Int8Layout
from oarlock_native._kernels.narrow import NARROW
from oarlock_native._kernels.pairs import has_dot
from oarlock_native._kernels.panels import PANEL_VECTORS, Packing, pack_block, pack_panels
from oarlock_native._kernels.sparse_gemm import pack_rows, sparse_gemm, store_transposed
from oarlock_native._kernels.sparse_gemv import pad_rows, sparse_gemv
from oarlock_native._kernels.sparse_layout import pack_sparse, tile_packed
from oarlock_native._kernels.windows import pack_windows
from oarlock_native._runtime.memory import ceil_div, round_up

if TYPE_CHECKING:
    from collections.abc import Callable

    import numpy as np

    from oarlock_native._codegen.builder import Kernel
    from oarlock_native._codegen.targets import Target

    Kernels = Callable[..., Kernel]


class GemmTypes(NamedTuple):
    """The dtypes of C = AB."""

    a: np.dtype
    b: np.dtype
    c: np.dtype
    rounds_b: np.dtype | None = None  # the 16-bit dtype that a float32 B stands for


@attrs.frozen(kw_only=True)
class DenseKernels:
    """B is packed in panels of `nr` columns, and read in blocks of `block_size` elements, `kc` deep.

    All three count words, of which each has `depth` elements along K.
    """

    depth: int
    nr: int
    kc: int
    block_size: int
    tile: Callable[[AForm, int, int], tuple[int, int]]  # from M and B's panels: its rows and panels
    gemm: Kernels
    pack_b: Kernels
    pack_b_block: Kernels


@attrs.frozen(kw_only=True)
class SparseKernels:
    """B is n:m. A is packed in transposed panels of `mr` rows for `gemm`, or padded for `gemv`."""

    mr: int
    gemv_is_faster: Callable[[int], bool]  # for so many rows, which do not fill a panel
    fewest_outputs: int  # with fewer, transposing A costs more than the zeros save
    gemm: Kernels
    pack_a: Kernels
    pack_a_windows: Kernels
    store_c: Kernels
    gemv: Kernels
    pad_a: Kernels
    pack_b: Kernels
    tile_packed_b: Kernels


@attrs.frozen(kw_only=True, eq=False)
class GemmConfig:
    types: GemmTypes
    target: Target
    packing: Packing  # of B
    dense: DenseKernels
    sparse: SparseKernels


def _tile_for_few_rows(M: int, panels: int) -> tuple[int, int]:
    """This is bandwidth-bound, so it matters most that the tiles divide evenly among threads."""
    return M, min((4, 3, 2), key=lambda count: round_up(panels, 2 * count)) if M == 1 else 2


def _tile_in_16_registers(form: AForm, M: int, panels: int) -> tuple[int, int]:
    """As many accumulators as the registers hold, with few of them wasted."""
    if form == "plain" and M <= 2:
        return _tile_for_few_rows(M, panels)
    return 4 if 1.1 * round_up(M, 4) < round_up(M, 6) else 6, 1


def _tile_in_32_registers(form: AForm, M: int, panels: int) -> tuple[int, int]:
    if form == "plain" and M <= 3:
        return _tile_for_few_rows(M, panels)
    wide_waste = round_up(M, 6) * round_up(panels, 2) / (round_up(M, 8) * panels)
    return (6, 2) if wide_waste < 1.1 else (6 if form == "indexed" else 8, 1)


def _gemv_is_faster(lanes: int, M: int) -> bool:
    """Its time goes with the rows. The GEMM's goes with their vectors, plus half a vector for the weights."""
    return M <= 12 or lanes * (1 + 2 * ceil_div(M, lanes)) > 3 * M


def _dense_kernels(target: Target, in_pairs: bool) -> DenseKernels:
    kernels = DenseKernels(
        depth=1 + in_pairs,
        nr=PANEL_VECTORS * target.lanes,
        kc=MAX_KC,
        block_size=BLOCK_FLOATS,
        tile=_tile_in_32_registers if target.registers >= 32 else _tile_in_16_registers,
        gemm=lambda target, *options: dense_gemm(target, in_pairs, *options),
        pack_b=pack_panels,
        pack_b_block=pack_block,
    )
    if not (in_pairs and target.has("amx-bf16")):
        return kernels
    return attrs.evolve(
        kernels,
        tile=lambda form, M, panels: (bfloat16_amx.ROWS, 1),
        gemm=lambda target, mr, panels, form, ending, *vectors: bfloat16_amx.amx_gemm(target, form, ending),
    )


@functools.cache
def find_config(target: Target, types: GemmTypes) -> GemmConfig | None:
    """A is float32, or bfloat16 where the processor multiplies that. B is converted as it is packed."""
    in_pairs = types.a.name == "bfloat16" and has_dot(target)
    readable = ("float32", "bfloat16") if in_pairs else ("float32", *NARROW)
    if types.c != "float32" or types.b.name not in readable or not (in_pairs or types.a == "float32"):
        return None
    packing = Packing(types.b.name, None if types.rounds_b is None else types.rounds_b.name, in_pairs)
    return GemmConfig(
        types=types,
        target=target,
        packing=packing,
        dense=_dense_kernels(target, in_pairs),
        sparse=SparseKernels(
            mr=max(32, 4 * target.lanes),
            gemv_is_faster=functools.partial(_gemv_is_faster, target.lanes),
            fewest_outputs=64,
            gemm=sparse_gemm,
            pack_a=pack_rows,
            pack_a_windows=pack_windows,
            store_c=store_transposed,
            gemv=sparse_gemv,
            pad_a=pad_rows,
            pack_b=lambda target, layout, is_transposed: pack_sparse(target, layout, is_transposed, packing),
            tile_packed_b=tile_packed,
        ),
    )


class Int8Config(NamedTuple):
    layout: Int8Layout
    mr: int  # the most rows whose sums fit the registers, beside the weights and their positions
    has_amx: bool


@functools.cache
def int8_config(target: Target, pattern: str) -> Int8Config:
    vnni, maddubs = ("avx512vnni", "avx512bw") if target.lanes == 16 else ("avxvnni", "avx2")
    dot: Dot = "signed" if not target.has(maddubs) else "vnni" if target.has(vnni) else "maddubs"
    if dot == "maddubs" and pattern == "paired":  # its shuffle carries the signs, which a pair does not share
        pattern = "2:4"
    is_one_instruction = dot == "vnni" or target.has("dotprod")
    mr = 4 if not is_one_instruction else 5 if pattern == "2:4" else 6
    has_amx = target.lanes == 16 and dot == "vnni" and target.has("amx-int8")
    return Int8Config(Int8Layout(dot, pattern, 2 if has_amx else target.registers // 8), mr, has_amx)
