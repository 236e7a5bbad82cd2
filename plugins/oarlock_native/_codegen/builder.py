"""Writing a kernel: its arguments, loops, branches and variables."""

from __future__ import annotations

import functools
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Concatenate, NamedTuple, ParamSpec, cast

import attrs
from llvmlite import ir

from oarlock_native._codegen import loading
from oarlock_native._codegen.expressions import F32, I32, I64, POINTER, Expr, Pointer, constant

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator, Sequence
    from contextlib import AbstractContextManager

    from oarlock_native._codegen.targets import Target

Options = ParamSpec("Options")

# A command is a run of 64-bit words: these three, and then the kernel's arguments.
KERNEL_WORD, TASKS_WORD, LENGTH_WORD, HEADER_WORDS = 0, 1, 2, 3
JUMP = -1
"""As its tasks, marks the command that ends a `Repeat`. It has the counter, the times, and how far back."""
KERNEL_TYPE = ir.FunctionType(I32, [POINTER, I64, POINTER])
"""`kernel(command, task, scratch)` does one of the command's tasks, and returns 1 to decline its inputs."""

THREAD_SCRATCH_BYTES = 1 << 18
THREAD_WORD = THREAD_SCRATCH_BYTES // 8 - 1  # the last word of a thread's scratch memory has its number


@attrs.frozen(eq=False)
class Variable:
    """A value that loops and branches can change. LLVM keeps it in a register."""

    code: ir.IRBuilder
    slot: ir.Value

    def get(self) -> Expr:
        return Expr(self.code, self.code.load(self.slot))

    def set(self, value: Expr) -> None:
        self.code.store(value.value, self.slot)


class FunctionBuilder:
    """One function in a module of its own."""

    def __init__(self, name: str, signature: ir.FunctionType, target: Target) -> None:
        self.target = target
        self.lanes = target.lanes
        self.module = ir.Module()
        self.function = ir.Function(self.module, signature, name)
        self.code = ir.IRBuilder(self.function.append_basic_block())

    def number(self, value: Expr | int) -> Expr:
        return value if isinstance(value, Expr) else constant(self.code, I64, value)

    def vector(self, value: float, element: ir.Type = F32) -> Expr:
        return constant(self.code, element, value, self.lanes)

    def variable(self, initial: Expr) -> Variable:
        with self.code.goto_entry_block():
            variable = Variable(self.code, self.code.alloca(initial.value.type))
        variable.set(initial)
        return variable

    def stack_memory(self, count: int, element: ir.Type = F32) -> Pointer:
        with self.code.goto_entry_block():
            slots = self.code.alloca(element, count)
        slots.type, slots.align = POINTER, 64
        return Pointer(self.code, slots, element)

    def after(self, vectors: Sequence[Expr], number: Expr) -> Expr:
        """`number`, once `vectors` are computed. Or else LLVM loads early, and runs out of registers."""
        register = "v" if self.target.has("avx") else "w" if self.target.has("neon") else None
        return number if register is None else number.opaque([(register, vector) for vector in vectors])

    def when(self, condition: Expr) -> AbstractContextManager[object]:
        block: AbstractContextManager[object] = self.code.if_then(condition.value)
        return block

    def either(self, condition: Expr) -> Iterator[bool]:
        """`for holds in either(condition):` writes the loop's body once for each outcome."""
        with self.code.if_else(condition.value) as branches:
            for holds, branch in zip((True, False), branches, strict=True):
                with branch:
                    yield holds

    @contextmanager
    def repeat(self, condition: Callable[[], Expr]) -> Iterator[None]:
        """A `while` loop."""
        test, body, after = (self.function.append_basic_block() for _ in range(3))
        self.code.branch(test)
        self.code.position_at_end(test)
        self.code.cbranch(condition().value, body, after)
        self.code.position_at_end(body)
        yield
        self.code.branch(test)
        self.code.position_at_end(after)

    @contextmanager
    def loop(self, start: Expr | int, stop: Expr | int, step: Expr | int = 1) -> Iterator[Expr]:
        """`for index in range(start, stop, step)`, with a positive step."""
        counter = self.variable(self.number(start))
        with self.repeat(lambda: counter.get() < stop):
            index = counter.get()
            yield index
            counter.set(index + step)

    def vectors(self, start: Expr | int, stop: Expr, lanes: int) -> Iterator[tuple[Expr, Expr | None]]:
        """Writes a loop's body twice: for whole vectors, and for the `count` elements that are left over."""
        rest = (stop - start) % lanes
        with self.loop(start, stop - rest, lanes) as index:
            yield index, None
        with self.when(rest > 0):
            yield stop - rest, rest

    def call_address(self, address: Expr, signature: ir.FunctionType, *arguments: ir.Value) -> Expr:
        function = self.code.inttoptr(address.value, signature.as_pointer())
        return Expr(self.code, self.code.call(function, arguments))

    def run_command(self, command: Pointer, task: ir.Value, scratch: ir.Value) -> Expr:
        return self.call_address((command + KERNEL_WORD).load(), KERNEL_TYPE, command.value, task, scratch)


class KernelBuilder(FunctionBuilder):
    """A kernel, which reads its arguments by name."""

    def __init__(self, name: str, target: Target, arguments: Sequence[str]) -> None:
        super().__init__(name, KERNEL_TYPE, target)
        command, task, scratch = self.function.args
        self.task = Expr(self.code, task)
        self.scratch = Pointer(self.code, scratch, F32)  # THREAD_SCRATCH_BYTES that no other thread uses
        self._arguments = arguments
        self._command = Pointer(self.code, command, I64)

    def size(self, name: str) -> Expr:
        return (self._command + (HEADER_WORDS + self._arguments.index(name))).load()

    def sizes(self, names: str) -> list[Expr]:
        return [self.size(name) for name in names.split()]

    def buffer(self, name: str, element: ir.Type = F32) -> Pointer:
        return Pointer(self.code, self.code.inttoptr(self.size(name).value, POINTER), element)

    def thread(self) -> Expr:
        """0 for the caller, and from 1 for the pool's workers."""
        return (self.scratch.of(I64) + THREAD_WORD).load()

    def task_range(self, total: Expr) -> tuple[Expr, Expr]:
        """This task's even part of `range(total)`."""
        tasks = (self._command + TASKS_WORD).load()
        return total * self.task // tasks, total * (self.task + 1) // tasks

    def delegate(self, name: str, *numbers: Expr) -> None:
        """If the argument `name` is a launch, run it on this thread, with `numbers` as its `caller_args`.

        Kernels that work on one another's data while it is in the cache are still compiled only once each.
        """
        slots = self.stack_memory(len(numbers), I64)
        with self.when((offset := self.size(name)) > 0):
            for index, number in enumerate(numbers):
                (slots + index).store(number)
            declined = self.run_command(self._command + offset, slots.address().value, self.scratch.value)
            self.decline_if(declined > 0)

    def caller_args(self, count: int) -> list[Expr]:
        slots = Pointer(self.code, self.code.inttoptr(self.task.value, POINTER), I64)
        return [(slots + index).load() for index in range(count)]

    def decline_if(self, condition: Expr) -> None:
        """Leave inputs that this kernel does not handle to the backend's own, for its result or its error."""
        with self.code.if_then(condition.value, likely=False):
            self.code.ret(I32(1))


class Launch(NamedTuple):
    """One command. An argument is a number, a launch to delegate to, or a buffer. Numbers may be formulas."""

    kernel: Kernel
    tasks: Any
    arguments: dict[str, Any]


class Repeat(NamedTuple):
    """Launches that run in turn `times` times, and at least once. The int64 at `counter` must start at 0."""

    launches: Sequence[Launch]
    times: Any
    counter: object


class Kernel(NamedTuple):
    """A variant of a kernel. It is compiled when a launch of it first has tasks."""

    write: Callable[..., None]
    target: Target
    options: tuple[Any, ...]

    def launch(self, tasks: Any, /, **arguments: object) -> Launch:
        return Launch(self, tasks, dict(sorted(arguments.items())))


def kernel(
    write: Callable[Concatenate[KernelBuilder, Options], None],
) -> Callable[Concatenate[Target, Options], Kernel]:
    """Turn `write(builder, *options)` into `kernel(target, *options)`."""
    variant = functools.wraps(write)(lambda target, *options: Kernel(write, target, options))
    return cast("Callable[Concatenate[Target, Options], Kernel]", variant)


@functools.cache
def kernel_address(
    write: Callable[..., None], target: Target, arguments: tuple[str, ...], *options: Any
) -> int:
    """Of the variant that finds its arguments in this order."""

    def module(symbol: str) -> ir.Module:
        builder = KernelBuilder(symbol, target, arguments)
        write(builder, *options)
        builder.code.ret(I32(0))
        return builder.module

    return loading.load(write.__name__, (write.__module__, arguments, options), target, module)
