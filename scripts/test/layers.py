#!/usr/bin/env python3
"""Fails on an import that goes up a crate's layers, or on top-level modules that import in a circle.

A crate with layers lists them in its root's comment. Names joined by "or" share a layer, and may
not import each other.
"""

import re
import sys
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
LAYERED = ["src/lib.rs", "tools/inspect/src/lib.rs"]
UNLAYERED = ["tools/cli/src/main.rs"]


def layers(root: Path) -> dict[str, int]:
    listed = re.search(r"imports only from those before it:([^.]*)\.", root.read_text())
    if not listed:
        sys.exit(f"{root} lists no layers")
    return {
        name: rank
        for rank, layer in enumerate(listed[1].split(","))
        for name in re.findall(r"`(\w+)`", layer)
    }


def first_names(path: str) -> Iterator[str]:
    """The first segment of `a::b`, or of each path in `{a::b, c::{d, e}}`."""
    depth, starts = 0, True
    for token in re.finditer(r"\w+|[{},]", path):
        depth += {"{": 1, "}": -1}.get(token[0], 0)
        if starts and token[0] not in "{},":
            yield token[0]
        if depth == 0:
            return
        starts = depth == 1 and token[0] in "{,"


def imports(root: Path) -> Iterator[tuple[Path, str, str]]:
    """Each file, its top-level module, and another that it names. Unit tests may name any."""
    for file in sorted(set(root.parent.rglob("*.rs")) - {root}):
        parts = [
            part
            for part in file.relative_to(root.parent).with_suffix("").parts
            if part != "mod"
        ]
        code = re.sub(
            r"//.*", "", re.split(r"#\[cfg\(test\)\]\s*mod \w+ \{", file.read_text())[0]
        )
        # Within a macro's body or an inline module, `super` is something nearer.
        code = re.sub(r"^ +(pub )?use super::.*", "", code, flags=re.MULTILINE)
        for found in re.finditer(
            rf"(?<![$\w:])(crate::|(super::){{{len(parts)}}})(?!\$)", code
        ):
            yield from (
                (file, parts[0], name)
                for name in first_names(code[found.end() :])
                if name != parts[0]
            )


def faults() -> Iterator[str]:
    for file in (
        file
        for folder in ("src", "lib", "tools")
        for file in (ROOT / folder).rglob("*.rs")
    ):
        if re.search(r'#\[path = "\.\./', file.read_text()):
            yield f"{file.relative_to(ROOT)}: a `#[path]` that leaves its folder cannot be packaged"
    for root in (ROOT / name for name in LAYERED):
        rank = layers(root)
        for file, module, name in imports(root):
            if module not in rank:
                yield f"{root.relative_to(ROOT)}: `{module}` is in no layer"
            elif rank.get(name, len(rank)) >= rank[module]:
                yield f"{file.relative_to(ROOT)}: `{module}` imports `{name}`, which is not before it"
    for root in (ROOT / name for name in UNLAYERED):
        graph: TopologicalSorter[str] = TopologicalSorter()
        for _, module, name in imports(root):
            graph.add(module, name)
        try:
            graph.prepare()
        except CycleError as error:
            yield f"{root.parent.relative_to(ROOT)}: a circle of imports: {' <- '.join(error.args[1])}"


if found := sorted(set(faults())):
    sys.exit("\n".join(found))
