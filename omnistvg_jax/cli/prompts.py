"""The syntax of `--box` and `--point`."""

import argparse
import re
from typing import NamedTuple

FORMS = {"box": "[WORD:]FRAME:X1,Y1,X2,Y2", "point": "[WORD:]FRAME:X,Y"}
_NUMBER = r"[-+]?(?:\d{1,9}\.?\d*|\.\d+)"
_PROMPT = re.compile(
    rf"(?:(?P<word>[^:]+):)?\s*(?:(?P<frame>-?\d{{1,9}})|(?P<seconds>{_NUMBER})\s*s)\s*:"
    rf"[\s(\[]*(?P<place>{_NUMBER}(?:[\s,;]+{_NUMBER})*)[\s)\]]*",
    re.IGNORECASE,
)


class TypedPrompt(NamedTuple):
    kind: str
    word: str | int | None
    frame: int | None
    seconds: float | None
    place: tuple[float, ...]


def parse(kind: str, text: str) -> TypedPrompt:
    match = _PROMPT.fullmatch(text)
    place = tuple(map(float, re.split(r"[\s,;]+", match["place"]))) if match else ()
    if not match or len(place) != FORMS[kind].count(",") + 1:
        hint = "FRAME counts from 0, or is seconds, as in 1.5s"
        raise argparse.ArgumentTypeError(f"must be {FORMS[kind]} in pixels ({hint}), not {text}")
    word = match["word"] and match["word"].strip()
    if word and word.isdecimal():
        raise argparse.ArgumentTypeError(f"takes a frame or seconds (90s), not minutes: {text}")
    return TypedPrompt(
        kind,
        int(word[1:]) if word and re.fullmatch(r"@\d{1,9}", word) else word,
        int(match["frame"]) if match["frame"] else None,
        float(match["seconds"]) if match["seconds"] else None,
        place,
    )
