"""Lists a compiled program's GPU kernels and its collectives, by parsing its HLO text."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

_COMPUTATION = re.compile(r"^(ENTRY )?%?([\w.-]+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"^ +(?:ROOT )?%?([\w.-]+) = (.*?) ([a-z-]+)\((.*?)\)(.*)", re.MULTILINE)
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_SCRATCH = re.compile(r", [su]8\[\d+\]\S*\)$")  # The last result of a library's call.
_CALLED = re.compile(r"(?:body|condition|to_apply|calls|_computations?)=(\{.*?\}|[%\w.-]+)")
_NAME = re.compile(r"%([\w.-]+)")
_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all"}
_FREE |= {"opt-barrier", "add-dependency", "async-done", "copy-done"}
_CONTROL = {"while", "conditional", "call", "async-start"}
_COLLECTIVE = re.compile(r"all-(reduce|gather|to-all)|reduce-scatter|collective-permute")


class Kernel(NamedTuple):
    scope: str
    launches: int
    bytes: int  # Of its operands and results, at one launch. Caches are ignored.
    unbounded: bool  # Whether it is in a loop with a data-dependent length, counted as one trip.


def parse_kernels(program: str) -> list[Kernel]:
    found = _COMPUTATION.findall(program)
    bodies = {name: body for _, name, body in found}

    def walk(name: str, trips: int, outer: str, unbounded: bool) -> Iterator[Kernel]:
        rows = list(_INSTRUCTION.finditer(bodies[name]))
        sizes = {row[1]: _bytes(_SCRATCH.sub("", row[2])) for row in rows}
        for row in rows:
            own, _, kind, operands, rest = row.groups()
            scope = named[1] if (named := re.search(r'op_name="([^"]*)"', rest)) else outer
            if kind in _CONTROL:
                known = re.search(r'known_trip_count":\{"n":"(\d+)', rest)
                times, unknown = int(known[1]) if known else 1, kind == "while" and not known
                for called in _NAME.findall(" ".join(_CALLED.findall(rest))):
                    yield from walk(called, trips * times, scope, unbounded or unknown)
            elif kind not in _FREE:
                moved = sizes[own] + sum(sizes[operand] for operand in _NAME.findall(operands))
                yield Kernel(scope, trips, moved, unbounded)

    [entry] = (name for is_entry, name, _ in found if is_entry)
    return list(walk(entry, 1, "", False))


def collective_names(program: str) -> list[str]:
    return [row[1] for row in _INSTRUCTION.finditer(program) if _COLLECTIVE.match(row[3])]


def count_ring_passes(program: str, shards: int) -> tuple[int, int]:
    """Returns the passes round a ring that the collectives need, and the bytes in all of them.

    An all-reduce is two passes. The result of a reduce-scatter is one of so many `shards`.
    """
    passes = size = 0
    for row in _INSTRUCTION.finditer(program):
        # An asynchronous collective counts where it ends, because its start also lists its input.
        if _COLLECTIVE.fullmatch(kind := row[3].removesuffix("-done")):
            times = 2 if kind == "all-reduce" else 1
            passes += times
            size += times * _bytes(row[2]) * (shards if kind == "reduce-scatter" else 1)
    return passes, size


def _bytes(arrays: str) -> int:
    return sum(
        int(bits or 8) * math.prod(map(int, filter(None, shape.split(",")))) // 8
        for bits, shape in _ARRAY.findall(arrays)
    )
