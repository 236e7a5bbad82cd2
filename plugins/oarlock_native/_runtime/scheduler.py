"""The machine code that runs a list of commands, and shares their tasks among threads.

The threads meet on a "board" of 64-bit words. A caller posts a command and a range of unclaimed tasks, takes
tasks from the front, and waits until all are done. Workers take from the back, so each thread tends to get
the same data from run to run. Nobody waits for a worker that is asleep: its tasks are simply taken.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from llvmlite import ir

from oarlock_native._codegen.builder import (
    HEADER_WORDS,
    JUMP,
    LENGTH_WORD,
    TASKS_WORD,
    THREAD_WORD,
    FunctionBuilder,
)
from oarlock_native._codegen.expressions import BOOL, I32, I64, POINTER, Expr, Pointer, call, constant

if TYPE_CHECKING:
    from oarlock_native._codegen.targets import Target

# The busiest words have cache lines of their own.
_OWNED, _UNCLAIMED, _COMMAND, _DONE, _DECLINED, YIELD_FUNCTION, BOARD_WORDS = 0, 8, 9, 16, 17, 24, 32

_PAUSES_BEFORE_SLEEP = 1 << 16  # a millisecond or two: enough to bridge the Python before a new shape
_PAUSES_BEFORE_YIELD = 1 << 10


class _Scheduler(FunctionBuilder):
    def __init__(self, name: str, signature: ir.FunctionType, target: Target) -> None:
        super().__init__(name, signature, target)
        self.board = Pointer(self.code, self.function.args[0], I64)
        self.scratch = self.function.args[1]

    def read(self, word: int) -> Expr:
        return Expr(self.code, self.code.load_atomic((self.board + word).value, "acquire", 8, typ=I64))

    def update(self, operation: str, word: int, value: Expr | int) -> None:
        self.code.atomic_rmw(operation, (self.board + word).value, self.number(value).value, "acq_rel")

    def swap_if(self, word: int, expected: Expr, new: Expr) -> Expr:
        outcome = self.code.cmpxchg(
            (self.board + word).value, expected.value, new.value, "acq_rel", "acquire"
        )
        return Expr(self.code, self.code.extract_value(outcome, 1))

    def run_task(self, command: Pointer, task: Expr) -> Expr:
        return self.run_command(command, task.value, self.scratch).convert(I64)

    def take_tasks(self, *, from_front: bool) -> Expr:
        """Claim and run tasks until none is left, and say whether there were any."""
        found = self.variable(constant(self.code, BOOL, 0))
        unclaimed = self.variable(self.read(_UNCLAIMED))  # the first task << 32 | the end
        with self.repeat(lambda: (unclaimed.get() >> 32) < (unclaimed.get() & 0xFFFFFFFF)):
            seen = unclaimed.get()
            with self.when(self.swap_if(_UNCLAIMED, seen, seen + (1 << 32) if from_front else seen - 1)):
                # Read after claiming: the command cannot change until this task is done.
                command = Pointer(self.code, self.code.inttoptr(self.read(_COMMAND).value, POINTER), I64)
                with self.when(
                    self.run_task(command, seen >> 32 if from_front else (seen & 0xFFFFFFFF) - 1) > 0
                ):
                    self.update("xchg", _DECLINED, 1)
                self.update("add", _DONE, 1)
                found.set(constant(self.code, BOOL, 1))
            unclaimed.set(self.read(_UNCLAIMED))
        return found.get()

    def pause(self, so_far: Expr) -> None:
        """Spin politely. Now and then let go of the core, in case a thread with real work wants it."""
        if self.target.is_x86:
            call(self.code, "llvm.x86.sse2.pause", ir.VoidType())
        elif self.target.is_arm:
            call(self.code, "llvm.aarch64.isb", ir.VoidType(), I32(15))
        with self.when((so_far % _PAUSES_BEFORE_YIELD).compare("==", _PAUSES_BEFORE_YIELD - 1)):
            self.call_address(self.read(YIELD_FUNCTION), ir.FunctionType(I32, []))

    def run_shared(self, command: Pointer, tasks: Expr) -> Expr:
        for word in (_DONE, _DECLINED):
            (self.board + word).store(self.number(0))
        (self.board + _COMMAND).store(Expr(self.code, self.code.ptrtoint(command.value, I64)))
        self.update("xchg", _UNCLAIMED, tasks)
        self.take_tasks(from_front=True)
        pauses = self.variable(self.number(0))
        with self.repeat(lambda: self.read(_DONE) < tasks):
            self.pause(pauses.get())
            pauses.set(pauses.get() + 1)
        return self.read(_DECLINED)

    def advance(self, command: Pointer) -> Expr:
        """The words from this command to the one that runs next."""
        words = self.variable((command + LENGTH_WORD).load())
        with self.when((command + TASKS_WORD).load().compare("==", JUMP)):
            address, times, back = ((command + (HEADER_WORDS + index)).load() for index in range(3))
            counter = command.at(address)
            counter.store(done := counter.load() + 1)
            words.set((done < times).select(-back, words.get()))
        return words.get()


def write_runner(symbol: str, target: Target) -> ir.Module:
    """`run(board, scratch, commands, start, stop)`: where a command declined, or else `stop`."""
    s = _Scheduler(symbol, ir.FunctionType(I64, [POINTER, POINTER, POINTER, I64, I64]), target)
    commands = Pointer(s.code, s.function.args[2], I64)
    start, stop = (Expr(s.code, argument) for argument in s.function.args[3:])
    (Pointer(s.code, s.scratch, I64) + THREAD_WORD).store(s.number(0))
    # While another caller has the workers, this one does all its tasks itself.
    has_workers = s.swap_if(_OWNED, s.number(0), s.number(1))
    position, declined = s.variable(start), s.variable(s.number(0))
    with s.repeat(lambda: (position.get() < stop) & declined.get().compare("==", 0)):
        command = commands + position.get()
        tasks = (command + TASKS_WORD).load()
        for shared in s.either(has_workers & (tasks > 1)):
            if shared:
                declined.set(s.run_shared(command, tasks))
            else:
                with s.loop(0, tasks) as task:
                    declined.set(declined.get() | s.run_task(command, task))
        position.set(position.get() + (declined.get() > 0).select(0, s.advance(command)))
    with s.when(has_workers):
        s.update("xchg", _OWNED, 0)
    s.code.ret(position.get().value)
    return s.module


def write_worker(symbol: str, target: Target) -> ir.Module:
    """`work(board, scratch)` takes tasks, and returns once there has been no caller for a while."""
    s = _Scheduler(symbol, ir.FunctionType(ir.VoidType(), [POINTER, POINTER]), target)
    idle = s.variable(s.number(0))
    with s.repeat(lambda: (idle.get() < _PAUSES_BEFORE_SLEEP) | (s.read(_OWNED) > 0)):
        idle.set(s.take_tasks(from_front=False).select(0, idle.get() + 1))
        s.pause(idle.get())
    s.code.ret_void()
    return s.module
