"""Reads a large JSON object one member at a time.

Streaming libraries such as ijson refuse a whole file for one NaN or lone surrogate, both of which
Python's `json` writes. Here they invalidate only the record that holds them.
"""

import itertools
import re
from collections.abc import Iterator
from typing import Any

from omnistvg_jax.core import storage
from omnistvg_jax.core.errors import UserError

_DELIMITER = re.compile(r"[ \t\r\n]*([{}:,])[ \t\r\n]*")


def members(path: storage.Path, expected: str) -> Iterator[tuple[str, Any]]:
    """Yields each key and value, duplicates included. `expected` describes them for errors."""
    decoder, chunks = storage.json_decoder(path), storage.read_text_chunks(path)
    buffer, start, before = "", 0, "{"

    def delimiter(position: int, choices: str) -> tuple[str, int]:
        if not (found := _DELIMITER.match(buffer, position)) or found[1] not in choices:
            raise ValueError
        return found[1], found.end()

    while before != "}":
        try:
            key, position = decoder.raw_decode(buffer, delimiter(start, before)[1])
            value, position = decoder.raw_decode(buffer, delimiter(position, ":")[1])
            after, _ = delimiter(position, ",}")
        except UserError:
            raise
        except (ValueError, RecursionError):
            # The member is incomplete. Double the buffer, so that it is not parsed too often.
            if not (more := "".join(itertools.islice(chunks, 1 + ((len(buffer) - start) >> 20)))):
                break
            buffer, start = buffer[start:] + more, 0
            continue
        if not isinstance(key, str):
            break
        yield key, value
        start, before = position, after
    if before == "}" and (buffer[start:] + "".join(chunks)).strip() == "}":
        return
    # The file is `{}` or is invalid. Parse it whole for a message with the line and the column.
    if storage.parse_json(storage.read_text(path), path) != {}:
        raise UserError(f"{path} must hold one JSON object that maps {expected}.")
