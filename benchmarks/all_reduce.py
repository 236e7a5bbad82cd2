"""A data-parallel step across two hosts with a slow link, with and without overlap, beside torch's DDP.

The hosts are network namespaces on this machine, and each has one rank with one thread.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from machine import describe_machine

Step = Callable[[], object]
COLUMNS = ("no all-reduce", "afterwards", "overlapped")
RATE, WARM_UPS = 0.01, 3


def batch(options: argparse.Namespace) -> Any:
    random = np.random.default_rng(int(os.environ["PMI_RANK"]))
    return random.standard_normal((options.batch, options.width), "float32")


@contextlib.contextmanager
def oarlock_step(form: str, column: str, options: argparse.Namespace) -> Iterator[Step]:
    import oarlock
    from oarlock import nn, static
    from oarlock_mpi._reducer import Group

    def layers() -> Any:
        pairs = ((nn.Linear(options.width, options.width), nn.Tanh()) for _ in range(options.layers))
        return nn.Sequential(*(one for pair in pairs for one in pair))

    x = oarlock.to_tensor(batch(options))
    if form == "Program":
        phase = oarlock.runner.Phase("main", scope=static.Scope())
        with static.program_guard(phase.main_program, phase.startup_program):
            loss = layers()(static.data("x", x.shape)).square().mean()
        phase.minimize(loss, lambda parameters: oarlock.optimizer.SGD(RATE, parameters=parameters))
        usual = Group.least_bucket_bytes, Group.most_bucket_bytes
        if column == "afterwards":  # a Program's buckets have no public setting
            Group.least_bucket_bytes = Group.most_bucket_bytes = math.inf
        context = oarlock.runner.Context(phase)
        is_alone = column == "no all-reduce"
        (oarlock.startup.SingleStartup if is_alone else oarlock.distributed.CollectiveStartup)(
            context
        ).startup(context)
        Group.least_bucket_bytes, Group.most_bucket_bytes = usual
        yield lambda: context.exe.run(phase.main_program, {"x": x}, scope=phase.scope)
        context.fleet.close()
        return

    model = oarlock.jit.to_static(layers()) if form == "to_static model" else layers()
    if column != "no all-reduce":
        sizes = {"comm_buffer_size": math.inf, "last_comm_buffer_size": math.inf}
        model = oarlock.DataParallel(model, **(sizes if column == "afterwards" else {}))
    optimizer = oarlock.optimizer.SGD(RATE, parameters=model.parameters())

    def step(x: Any) -> None:
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.clear_grad(False)

    run = oarlock.jit.to_static(step) if form == "to_static step" else step
    yield lambda: run(x)


@contextlib.contextmanager
def torch_step(form: str, column: str, options: argparse.Namespace) -> Iterator[Step]:
    import torch

    pairs = ((torch.nn.Linear(options.width, options.width), torch.nn.Tanh()) for _ in range(options.layers))
    model, x = torch.nn.Sequential(*(one for pair in pairs for one in pair)), torch.tensor(batch(options))
    if column != "no all-reduce":
        if not torch.distributed.is_initialized():
            address, rank = f"tcp://{options.first_host}:29500", int(os.environ["PMI_RANK"])
            torch.distributed.init_process_group("gloo", address, rank=rank, world_size=2)
        megabytes = options.layers * options.width**2 * 4 / (1 << 20)
        cap = megabytes * 2 if column == "afterwards" else None if "default" in form else megabytes / 8
        model = torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=cap)
    optimizer = torch.optim.SGD(model.parameters(), RATE)

    def step() -> None:
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    yield step


def as_a_rank(options: argparse.Namespace) -> None:
    import oarlock.distributed as dist

    forms = dict.fromkeys(["eager", "to_static model", "to_static step", "Program"], oarlock_step)
    if importlib.util.find_spec("torch"):
        forms |= dict.fromkeys(["torch DDP, default buckets", "torch DDP, 8 buckets"], torch_step)
    for form in (form for form in forms if options.only in form):
        medians = []
        for column in COLUMNS:
            with forms[form](form, column, options) as step:
                times = []
                for _ in range(WARM_UPS + options.steps):
                    dist.barrier()
                    start = time.perf_counter()
                    step()
                    times.append(time.perf_counter() - start)
            medians.append(statistics.median(times[WARM_UPS:]))
        if dist.get_rank() == 0:
            print(f"| {form} | {' | '.join(f'{one * 1e3:.0f} ms' for one in medians)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"megabits": 1000, "layers": 8, "width": 1024, "batch": 512, "steps": 9}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--only", default="", help="the rows whose names have this")
    parser.add_argument("--first-host", help=argparse.SUPPRESS)
    if (options := parser.parse_args()).first_host:
        as_a_rank(options)
        return
    script = Path(__file__).resolve()
    sys.path.append(str(script.parents[1] / "tests"))
    from separate_hosts import Hosts

    print(describe_machine(), json.dumps(vars(options)), sep="\n")
    print(f"| Step | {' | '.join(COLUMNS)} |\n|---|---|---|---|", flush=True)
    threads = dict.fromkeys(["OARLOCK_NUM_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), Hosts(2) as hosts:
        hosts.slow_down(options.megabits)
        launch = [Path(sys.executable).with_name("oarlock"), "launch", "--hosts", ",".join(hosts.addresses)]
        command = [*launch, sys.executable, script, *sys.argv[1:], "--first-host", hosts.addresses[0]]
        environment = {**os.environ, **threads, "GLOO_SOCKET_IFNAME": "wire"}
        launchers = [subprocess.Popen(hosts.on(host, *command), env=environment) for host in (0, 1)]
        sys.exit(max([one.wait() for one in launchers]))


if __name__ == "__main__":
    main()
