"""Reads a large JSON object one member at a time.

Streaming parsers refuse NaN and half an emoji, which Python writes, and here spoil one record only.
"""

import itertools
import re
from collections.abc import Iterator
from typing import Any

from omnistvg_jax.core import storage
from omnistvg_jax.core.errors import UserError

_MARK = re.compile(r"[ \t\r\n]*([{}:,])[ \t\r\n]*")


def members(path: storage.Path, expected: str) -> Iterator[tuple[str, Any]]:
    """Yields each key, a repeated one too, with its value. `expected` says what they are."""
    decoder, pieces = storage.json_decoder(path), storage.read_text_chunks(path)
    text, at, before = "", 0, "{"

    def mark(place: int, choices: str) -> tuple[str, int]:
        if not (found := _MARK.match(text, place)) or found[1] not in choices:
            raise ValueError
        return found[1], found.end()

    while before != "}":
        try:
            key, place = decoder.raw_decode(text, mark(at, before)[1])
            value, place = decoder.raw_decode(text, mark(place, ":")[1])
            after, _ = mark(place, ",}")
        except UserError:
            raise
        except (ValueError, RecursionError):
            # The text that is held doubles, so that a long member is not parsed again and again.
            if not (more := "".join(itertools.islice(pieces, 1 + ((len(text) - at) >> 20)))):
                break
            text, at = text[at:] + more, 0
            continue
        if not isinstance(key, str):
            break
        yield key, value
        at, before = place, after
    if before == "}" and (text[at:] + "".join(pieces)).strip() == "}":
        return
    # Python's own message has the line and the column.
    if storage.parse_json(storage.read_text(path), path, []) != {}:
        raise UserError(f"{path} must hold one JSON object that maps {expected}.")
