"""Runs pytest on this checkout on aarch64, under QEMU.

python tests/on_arm.py neon-dotprod tests/plugins/native/test_products.py [pytest's options]
"""

import argparse
import contextlib
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import arm_root

# Each has no more than it needs, so that an instruction from a later set faults.
PROCESSORS = {"neon": "cortex-a72", "neon-dotprod": "neoverse-n1", "neon-bf16": "max"}


def _register_checkout(folder):
    """The metadata of an editable install, in which oarlock and pytest find their plugins."""
    (info := folder / "oarlock-0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: oarlock\nVersion: 0\n")
    lines = []
    for group, entries in arm_root.PROJECT["entry-points"].items():
        lines += [f"[{group}]", *(f"{name} = {value}" for name, value in entries.items())]
    (info / "entry_points.txt").write_text("\n".join(lines) + "\n")


@contextlib.contextmanager
def arm_python(isa):
    """A script that acts as an aarch64 Python. It is `sys.executable` there, so tests can start more."""
    built = arm_root.built()
    with tempfile.TemporaryDirectory() as name:
        _register_checkout(folder := Path(name))
        sources = [arm_root.CHECKOUT / part for part in ("core", "plugins", "hookspecs")]
        path = os.pathsep.join(map(str, [*sources, folder, built / "site"]))
        qemu = [built / "qemu-aarch64", "-cpu", PROCESSORS[isa], "-L", built / "root"]
        python = built / f"root/usr/bin/python{arm_root.VERSION}"
        (script := folder / "python").write_text(
            "#!/bin/sh\n"
            "unset PYTHONDONTWRITEBYTECODE  # compiling the source is slow under emulation\n"
            f"export PYTHONPYCACHEPREFIX={shlex.quote(str(built / 'bytecode'))}\n"
            f"export PYTHONHOME={shlex.quote(str(built / 'root/usr'))} PYTHONNOUSERSITE=1\n"
            f'export PYTHONPATH={shlex.quote(path)}"${{PYTHONPATH:+:$PYTHONPATH}}"\n'
            f'exec {shlex.join(map(str, qemu))} -0 "$0" {shlex.quote(str(python))} "$@"\n'
        )
        script.chmod(0o755)
        yield script


def run_python(isa, *arguments, **options):
    # The host's packages, and the settings of a pytest that is running here, stay out.
    inherited = {
        name: value for name, value in os.environ.items() if not name.startswith(("PYTEST", "PYTHON"))
    }
    with arm_python(isa) as python:
        return subprocess.run([python, *arguments], env=inherited | {"OARLOCK_ISA": isa}, **options)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("isa", choices=PROCESSORS)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="for pytest")
    options = parser.parse_args()
    try:
        sys.exit(run_python(options.isa, "-m", "pytest", *options.arguments).returncode)
    except arm_root.UnavailableError as error:
        sys.exit(str(error))
