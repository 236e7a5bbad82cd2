"""Made-up rows in Criteo's raw format, with about its gaps and its long tails of rare categories."""

from __future__ import annotations

from pathlib import Path

import numpy as np

_BLOCK = 20_000
_CATEGORIES = np.geomspace(4, 5e6, 26).astype(int)  # how many values each column has


def write_rows(path: Path, count: int) -> None:
    random = np.random.default_rng(0)
    with path.open("w", encoding="ascii") as file:
        for start in range(0, count, _BLOCK):
            rows = min(_BLOCK, count - start)
            integers = random.lognormal(1.5, 1.2, (rows, 13)).astype(int)
            ranks = (_CATEGORIES ** random.random((rows, 26))).astype(int)  # Zipf's law
            logits = (ranks[:, ::5] % 2 - 0.5).sum(1) * 0.6 + np.log1p(integers[:, 0]) * 0.4 - 2
            labels = random.random(rows) < 1 / (1 + np.exp(-logits))
            codes = np.char.mod("%08x", (ranks + np.arange(26) * 10**7) * 2654435761 % 2**32)
            fields = np.hstack([integers.astype(str), codes])
            fields[random.random(fields.shape) < [0.2] * 13 + [0.1] * 26] = ""
            lines = zip(labels.astype(int).tolist(), map("\t".join, fields.tolist()), strict=True)
            file.writelines(f"{label}\t{rest}\n" for label, rest in lines)
