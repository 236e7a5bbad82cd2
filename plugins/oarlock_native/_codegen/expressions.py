"""Scalars, vectors and pointers of generated code, with Python's operators."""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeAlias

import attrs
from llvmlite import ir

if TYPE_CHECKING:
    from collections.abc import Sequence

BOOL, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F32, F64 = ir.FloatType(), ir.DoubleType()
POINTER = ir.PointerType()


class _Bfloat16(ir.Type):  # type: ignore[misc]
    """llvmlite has no name for it. Only intrinsics' operands have this type."""

    intrinsic_name = "b16"

    def _to_string(self) -> str:
        return "bfloat"


BF16 = _Bfloat16()

Operand: TypeAlias = "Expr | float"


def _bits(element: ir.Type) -> int:
    return int(element.intrinsic_name[1:])


def _mangled(kind: ir.Type) -> str:
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{_mangled(kind.element)}"
    return str(kind.intrinsic_name)


def call(code: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value) -> Expr:
    """Call an LLVM intrinsic."""
    function = code.module.globals.get(name) or ir.Function(
        code.module, ir.FunctionType(result, [argument.type for argument in arguments]), name
    )
    return Expr(code, code.call(function, arguments))


def _opaque(code: ir.IRBuilder, value: ir.Value, needs: Sequence[tuple[str, Expr]] = ()) -> ir.Value:
    """The same value, in a register. LLVM cannot see through it, and so keeps the instructions around it.

    It seems to read `needs` as well, each in the named kind of register. A vector must be one of x86's.
    """
    arguments = [value, *(one.value for _, one in needs)]
    signature = ir.FunctionType(value.type, [argument.type for argument in arguments])
    own = "=v,0" if isinstance(value.type, ir.VectorType) else "=r,0"
    result = code.asm(
        signature, "", ",".join([own, *(kind for kind, _ in needs)]), arguments, side_effect=False
    )
    result.attributes.add("readnone")
    return result


@attrs.frozen(eq=False)
class Expr:
    """A scalar or a vector. A Python number or a scalar beside a vector is repeated in every lane."""

    code: ir.IRBuilder
    value: ir.Value

    @property
    def lanes(self) -> int | None:
        return getattr(self.value.type, "count", None)

    @property
    def element(self) -> ir.Type:
        return getattr(self.value.type, "element", self.value.type)

    @property
    def is_float(self) -> bool:
        return self.element in (F32, F64)

    def derive(self, value: ir.Value) -> Expr:
        return Expr(self.code, value)

    def shaped(self, element: ir.Type) -> ir.Type:
        """The type with as many lanes as this one, of `element`."""
        return ir.VectorType(element, self.lanes) if self.lanes else element

    def like(self, other: Operand) -> Expr:
        """`other`, with as many lanes as this one."""
        if not isinstance(other, Expr):
            return constant(self.code, self.element, other, self.lanes)
        return other.splat(self.lanes) if self.lanes and not other.lanes else other

    def matched(self, other: Operand) -> tuple[ir.Value, ir.Value]:
        second = self.like(other)
        return second.like(self).value, second.value

    def __add__(self, other: Operand) -> Expr:
        return self._binary("fadd", "add", other)

    def __sub__(self, other: Operand) -> Expr:
        return self._binary("fsub", "sub", other)

    def __mul__(self, other: Operand) -> Expr:
        return self._binary("fmul", "mul", other)

    def __truediv__(self, other: Operand) -> Expr:
        return self.derive(self.code.fdiv(*self.matched(other)))

    def __floordiv__(self, other: Operand) -> Expr:
        return self.derive(self.code.udiv(*self.matched(other)))

    def __mod__(self, other: Operand) -> Expr:
        return self.derive(self.code.urem(*self.matched(other)))

    def __and__(self, other: Operand) -> Expr:
        return self.derive(self.code.and_(*self.matched(other)))

    def __or__(self, other: Operand) -> Expr:
        return self.derive(self.code.or_(*self.matched(other)))

    def __lshift__(self, other: Operand) -> Expr:
        return self.derive(self.code.shl(*self.matched(other)))

    def __rshift__(self, other: Operand) -> Expr:
        return self.derive(self.code.lshr(*self.matched(other)))

    def __neg__(self) -> Expr:
        return self.derive(
            self.code.fneg(self.value) if self.is_float else self.code.sub(*self.matched(0)[::-1])
        )

    def __lt__(self, other: Operand) -> Expr:
        return self.compare("<", other)

    def __le__(self, other: Operand) -> Expr:
        return self.compare("<=", other)

    def __gt__(self, other: Operand) -> Expr:
        return self.compare(">", other)

    def __ge__(self, other: Operand) -> Expr:
        return self.compare(">=", other)

    def _binary(self, for_floats: str, for_integers: str, other: Operand) -> Expr:
        return self.derive(
            getattr(self.code, for_floats if self.is_float else for_integers)(*self.matched(other))
        )

    def compare(self, relation: str, other: Operand) -> Expr:
        """As in Python, only `!=` holds for NaN."""
        if self.is_float:
            compare = self.code.fcmp_unordered if relation == "!=" else self.code.fcmp_ordered
        else:
            compare = self.code.icmp_unsigned if self.element == BOOL else self.code.icmp_signed
        return self.derive(compare(relation, *self.matched(other)))

    def select(self, if_true: Operand, if_false: Operand) -> Expr:
        """With this as the condition. At least one choice is an `Expr`."""
        model = if_true if isinstance(if_true, Expr) else if_false
        assert isinstance(model, Expr)
        model = self.like(model)
        return self.derive(
            self.code.select(self.value, model.like(if_true).value, model.like(if_false).value)
        )

    def min(self, limit: Operand) -> Expr:
        return (self > limit).select(limit, self)

    def max(self, limit: Operand) -> Expr:
        return (self < limit).select(limit, self)

    def intrinsic(self, name: str, *others: Operand) -> Expr:
        """`llvm.<name>`, where the operands and the result are all of this type."""
        arguments = [self.value, *(self.like(other).value for other in others)]
        return call(self.code, f"llvm.{name}.{_mangled(self.value.type)}", self.value.type, *arguments)

    def fma(self, factor: Operand, addend: Operand) -> Expr:
        """`self * factor + addend`, fused where the processor can."""
        return self.intrinsic("fmuladd", factor, addend)

    def convert(self, element: ir.Type) -> Expr:
        """The same numbers in another type; any but from floats to integers."""
        if element == self.element:
            return self
        if element == BOOL:
            return self.compare("!=", 0)
        if self.is_float:
            name = "fpext" if element == F64 else "fptrunc"
        elif element in (F32, F64):
            name = "uitofp" if self.element == BOOL else "sitofp"
        else:
            name = (
                "zext" if self.element == BOOL else "sext" if element.width > self.element.width else "trunc"
            )
        return self.derive(getattr(self.code, name)(self.value, self.shaped(element)))

    def unsigned(self, element: ir.Type) -> Expr:
        """The same bits in a wider integer."""
        return self.derive(self.code.zext(self.value, self.shaped(element)))

    def rotated(self, places: int) -> Expr:
        """The bits turned to the right."""
        return self.intrinsic("fshr", self, places % self.element.width)

    def opaque(self, needs: Sequence[tuple[str, Expr]] = ()) -> Expr:
        return self.derive(_opaque(self.code, self.value, needs))

    def reinterpret(self, element: ir.Type) -> Expr:
        """The same bits as another type, in more or fewer lanes if its width differs."""
        lanes = self.lanes and self.lanes * _bits(self.element) // _bits(element)
        return self.derive(self.code.bitcast(self.value, ir.VectorType(element, lanes) if lanes else element))

    def splat(self, lanes: int) -> Expr:
        empty = ir.Constant(ir.VectorType(self.element, 1), ir.Undefined)
        return self.derive(self.code.insert_element(empty, self.value, I32(0))).shuffle([0] * lanes)

    def shuffle(self, picks: Sequence[int], second: Expr | None = None) -> Expr:
        """The given lanes of this vector, followed by `second`."""
        mask = ir.Constant(ir.VectorType(I32, len(picks)), list(picks))
        return self.derive(self.code.shuffle_vector(self.value, (second or self).value, mask))

    def lane(self, index: int) -> Expr:
        return self.derive(self.code.extract_element(self.value, I32(index)))

    def any(self) -> Expr:
        return self.derive(self.code.bitcast(self.value, ir.IntType(self.lanes))).compare("!=", 0)


def constant(code: ir.IRBuilder, element: ir.Type, number: float, lanes: int | None = None) -> Expr:
    return Expr(
        code, ir.Constant(ir.VectorType(element, lanes), [number] * lanes) if lanes else element(number)
    )


def lane_numbers(code: ir.IRBuilder, element: ir.Type, lanes: int) -> Expr:
    return Expr(code, ir.Constant(ir.VectorType(element, lanes), list(range(lanes))))


def first_lanes(count: Expr, lanes: int) -> Expr:
    """A mask of the first `count` lanes. `count` may be negative, or more than there are."""
    return lane_numbers(count.code, I32, lanes) < count.max(0).min(lanes).convert(I32)


@attrs.frozen(eq=False)
class Pointer:
    """An address of elements. With a `count`, only that many lanes touch memory; the others read as zero."""

    code: ir.IRBuilder
    value: ir.Value
    element: ir.Type

    def __add__(self, offset: Expr | int) -> Pointer:
        index = offset.value if isinstance(offset, Expr) else I64(offset)
        return Pointer(self.code, self.code.gep(self.value, [index], source_etype=self.element), self.element)

    @property
    def itemsize(self) -> int:
        return _bits(self.element) // 8

    def address(self) -> Expr:
        return Expr(self.code, self.code.ptrtoint(self.value, I64))

    def at(self, address: Expr) -> Pointer:
        return Pointer(self.code, self.code.inttoptr(address.value, POINTER), self.element)

    def of(self, element: ir.Type) -> Pointer:
        return attrs.evolve(self, element=element)

    def opaque(self) -> Pointer:
        return Pointer(self.code, _opaque(self.code, self.value), self.element)

    def load(self, lanes: int | None = None, count: Expr | None = None) -> Expr:
        kind = ir.VectorType(self.element, lanes) if lanes else self.element
        if count is None or lanes is None:
            return Expr(self.code, self.code.load(self.value, typ=kind, align=1))
        return self.load_where(first_lanes(count, lanes))

    def load_where(self, mask: Expr | None, lanes: int | None = None) -> Expr:
        """Without a mask, all of `lanes`."""
        if mask is None:
            return self.load(lanes)
        kind = mask.shaped(self.element)
        arguments = (self.value, I32(1), mask.value, ir.Constant(kind, None))
        return call(self.code, f"llvm.masked.load.{_mangled(kind)}.p0", kind, *arguments)

    def gather(self, offsets: Expr, mask: Expr) -> Expr:
        """The elements at these offsets, and zeros outside the mask."""
        addresses = self.code.inttoptr((offsets * self.itemsize + self.address()).value, mask.shaped(POINTER))
        kind = mask.shaped(self.element)
        arguments = (addresses, I32(1), mask.value, ir.Constant(kind, None))
        return call(self.code, f"llvm.masked.gather.{_mangled(kind)}.v{mask.lanes}p0", kind, *arguments)

    def store(self, value: Expr, count: Expr | None = None) -> None:
        if count is None or value.lanes is None:
            self.code.store(value.value, self.value, align=1)
            return
        # A masked store is slow on some processors, so a full vector does without.
        with self.code.if_else((count >= value.lanes).value, likely=True) as (full, partial):
            with full:
                self.store(value)
            with partial:
                self.store_where(value, first_lanes(count, value.lanes))

    def store_where(self, value: Expr, mask: Expr | None) -> None:
        if mask is None:
            self.store(value)
            return
        arguments = (value.value, self.value, I32(1), mask.value)
        call(self.code, f"llvm.masked.store.{_mangled(value.value.type)}.p0", ir.VoidType(), *arguments)

    def prefetch(self, level: int = 1) -> None:
        """Start to bring this address into that level of the cache. Any address is safe."""
        call(self.code, "llvm.prefetch.p0", ir.VoidType(), self.value, I32(0), I32(4 - level), I32(1))

    def unless(self, condition: Expr, other: Pointer) -> Pointer:
        """This address, or `other` if `condition` holds."""
        return attrs.evolve(self, value=self.code.select(condition.value, other.value, self.value))
