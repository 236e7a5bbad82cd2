"""A config as plain values, with the line that each came from, and what is wrong with it so far."""

from __future__ import annotations

import copy
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs
import yaml

from oarlock_runner._wording import shown

Place = tuple[str | int, ...]
"""The keys and list positions that lead to a value."""

MOST_BYTES = 1 << 17
_MOST_VALUES = 50_000  # aliases can make a short file stand for billions
_MOST_DEPTH = 32
_NAMED_LISTS = ("runner", "phase", "dataset")
# YAML 1.1 would also make numbers of 007, 2024_01 and 12:30, which are more likely folders.
_PLAIN_INTEGER = re.compile(r"[-+]?(0|[1-9]\d*|[1-9]\d{0,2}(_\d{3})+)")


class _Loader(yaml.SafeLoader):
    """Also reads `1e-3` as a number, as YAML 1.2 does."""


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)


@attrs.define
class Document:
    label: str
    tree: dict[str, Any]
    origins: dict[Place, str] = attrs.field(factory=dict)
    _problems: list[str] = attrs.field(factory=list, init=False)

    def _described(self, place: Place, text: str) -> str:
        known = next((place[:end] for end in range(len(place), 0, -1) if place[:end] in self.origins), None)
        names = list(place)
        if len(place) > 1 and place[0] in _NAMED_LISTS and isinstance(place[1], int):
            entry = self.tree[place[0]][place[1]]
            names[1] = entry.get("name", place[1]) if isinstance(entry, dict) else place[1]
        where = self.label if known is None else self.origins[known]
        return f"{where}: {'.'.join(map(str, names))}{': ' if names else ''}{text}"

    def reject(self, place: Place, problem: str) -> None:
        if (text := self._described(place, problem)) not in self._problems:
            self._problems.append(text)

    def warn(self, place: Place, text: str) -> None:
        warnings.warn(self._described(place, text), stacklevel=2)

    def stop_if_rejected(self) -> None:
        if self._problems:
            more = [f"and {len(self._problems) - 20} more"] * (len(self._problems) > 20)
            raise ValueError(
                "\n  ".join(["nothing was run, because of the config:", *self._problems[:20], *more])
            )

    def override(self, setting: str) -> None:
        """Apply `runner.NAME.epochs=3`. The value is YAML."""
        dotted, equals, text = setting.partition("=")
        origin, keys = f"-o {shown(setting)}", dotted.strip().split(".")
        if not equals or not all(keys):
            raise ValueError(f"{origin}: write key=value, as in runner.NAME.epochs=3")
        holder: Any = self.tree
        place: Place = ()
        for depth, key in enumerate(keys, 1):
            step: str | int = key
            if isinstance(holder, list):
                names = [str(entry.get("name")) if isinstance(entry, dict) else "" for entry in holder]
                if key not in names:
                    raise ValueError(
                        f"{origin}: no {place[-1]} is named {key!r}; write {place[-1]}.NAME.KEY=VALUE, with "
                        f"one of {names}"
                    )
                step = names.index(key)
            elif not isinstance(holder, dict):
                raise ValueError(f"{origin}: {place[-1]} is {shown(holder)}, and has no keys; set it whole")
            place = (*place, step)
            if depth < len(keys):
                if isinstance(holder, dict) and (holder.get(key) is None or isinstance(holder[key], bool)):
                    holder[key], self.origins[place] = {}, origin
                holder = holder[step]
        holder[place[-1]] = text if text.startswith("{workspace}") else _parsed(text, origin)[0]
        self.origins = {at: was for at, was in self.origins.items() if at[: len(place)] != place}
        self.origins[place] = origin


def read_document(source: str | Path | Mapping[str, Any]) -> Document:
    if isinstance(source, Mapping):
        return Document("the config", copy.deepcopy(dict(source)))
    with Path(source).open("rb") as file:
        content = file.read(MOST_BYTES + 1)
    if len(content) > MOST_BYTES:
        raise ValueError(
            f"{source} is larger than {MOST_BYTES >> 10} KiB, the limit for a config; is it data?"
        )
    tree, origins = _parsed(content, str(source))
    if not isinstance(tree, dict):
        raise ValueError(f"{source} is no config: it must be a map with mode, runner, phase and dataset")
    return Document(str(source), tree, origins)


def _parsed(content: str | bytes, label: str) -> tuple[Any, dict[Place, str]]:
    origins: dict[Place, str] = {}
    flattened: dict[yaml.Node, dict[str, tuple[yaml.Node, yaml.Node]]] = {}

    def origin(node: yaml.Node) -> str:
        return f"{label}, line {node.start_mark.line + 1}"

    def value_of(node: yaml.Node, place: Place) -> Any:
        if len(origins) > _MOST_VALUES or len(place) > _MOST_DEPTH:
            raise RecursionError
        if node.tag.endswith((":int", ":timestamp")) and not _PLAIN_INTEGER.fullmatch(str(node.value)):
            return node.value
        if isinstance(node, yaml.ScalarNode) or not node.tag.endswith((":map", ":seq")):
            try:
                return loader.construct_object(node, deep=True)
            except ValueError as error:
                raise ValueError(f"{origin(node)}: {error}; put the value in quotes") from None
        if isinstance(node, yaml.SequenceNode):
            origins.update({(*place, index): origin(item) for index, item in enumerate(node.value)})
            return [value_of(item, (*place, index)) for index, item in enumerate(node.value)]
        pairs = merged(node)
        origins.update({(*place, name): origin(key) for name, (key, _) in pairs.items()})
        return {name: value_of(item, (*place, name)) for name, (_, item) in pairs.items()}

    def merged(node: yaml.Node) -> dict[str, tuple[yaml.Node, yaml.Node]]:
        """A map's keys and values by name, with what `<<` brings."""
        if not isinstance(node, yaml.MappingNode) or any(type(k.value) is not str for k, _ in node.value):
            raise ValueError(f'{origin(node)}: expected keys and values. Put "{{workspace}}/..." in quotes')
        if node not in flattened:
            pairs: dict[str, tuple[yaml.Node, yaml.Node]] = {}
            for key, item in node.value:
                if key.value in pairs:
                    first = pairs[key.value][0].start_mark.line + 1
                    raise ValueError(f"{origin(key)}: {shown(key.value)} is on line {first} too; keep one")
                pairs[key.value] = key, item
            if "<<" in pairs:
                bases = pairs.pop("<<")[1]
                for base in bases.value if isinstance(bases, yaml.SequenceNode) else [bases]:
                    pairs = merged(base) | pairs
            flattened[node] = pairs
        return flattened[node]

    try:
        loader = _Loader(content)
        root = loader.get_single_node()
        return (None if root is None else value_of(root, ())), origins
    except RecursionError:
        raise ValueError(
            f"{label} stands for over {_MOST_VALUES:,} values, or is nested over {_MOST_DEPTH} deep, which "
            "are the limits for a config"
        ) from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ValueError(
            f"{label}{line}: this is not YAML ({error.problem}). Indent with spaces, and put a value that "
            "starts with {workspace} in quotes"
        ) from None
    except yaml.YAMLError as error:
        raise ValueError(f"{label} is not UTF-8 text ({' '.join(str(error).split())}); save it so") from None
