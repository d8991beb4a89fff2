"""Numbers that a device printed, and how exact they are."""

from __future__ import annotations

import codecs
import math
import re
from collections.abc import Iterator, Sequence

import numpy as np

from samebits.ir import Array

_PUNCTUATION = str.maketrans(dict.fromkeys(",;|[](){}\"'", " ") | {"\N{MINUS SIGN}": "-"})
_NUMBER = r"[-+]?(?:0x[0-9a-f]+|(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?f?|nan|inf(?:inity)?)"
_ROW = re.compile(rf"^[^\S\n]*+(?:(?>{_NUMBER})(?:[^\S\n]++|$))++$", re.MULTILINE | re.ASCII)
_COMMENT = re.compile(r"(?:#|//).*")
_LABEL = re.compile(r"^.*[:=]", re.MULTILINE)  # as in "out[3] = 0.5"
_DECIMAL_COMMA = re.compile(r"(?<![\d,.])(\d+),(\d+)(?![\d,.])")
_BRACKETED = re.compile(r"\(([\d.]+)\)")  # which a spreadsheet writes for a negative number
_SAMPLES = 4096


def _decoded(content: bytes) -> str:
    is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = content.decode("utf-16" if is_wide else "utf-8-sig", errors="replace")
    return _BRACKETED.sub(r"?\1", _COMMENT.sub("", "\n".join(text.lower().splitlines())))


def _counts(tokens: Sequence[str]) -> bool:
    """Whether they number some rows or columns, from 0 or from 1."""
    first = int(tokens[0] == "1")
    return all(token == str(at) for at, token in enumerate(tokens, start=first))


def _trimmed(rows: list[list[str]]) -> Iterator[list[list[str]]]:
    """The rows, and then without a first row or column that only numbers or sizes the rest."""
    yield rows
    bodies = [rows]
    if len(rows) > 1 and all(token.isdecimal() and len(token) < 12 for token in rows[0]):
        if _counts(rows[0]) or math.prod(map(int, rows[0][:8])) == sum(map(len, rows[1:])):
            bodies.append(rows[1:])
            yield rows[1:]
    for body in bodies:
        if body and _counts([row[0] for row in body]):
            yield [row[1:] for row in body]


def token_lists(content: bytes) -> Iterator[list[str]]:
    """Each way to take the text as a list of numbers, the plainest first.

    Lines with words are skipped. The caller knows how many numbers there should be.
    """
    whole = _decoded(content)
    texts = [whole, _LABEL.sub("", whole)] if ":" in whole or "=" in whole else [whole]
    for text in texts:
        for spelled in dict.fromkeys([text, _DECIMAL_COMMA.sub(r"\1.\2", text)]):
            rows = [row.split() for row in _ROW.findall(spelled.translate(_PUNCTUATION))]
            yield from ([token for row in body for token in row] for body in _trimmed(rows))


def described(content: bytes) -> str:
    """What the text holds, for a message that says why it is not the tensor."""
    count = len(next(token_lists(content)))
    lines = enumerate(_decoded(content).translate(_PUNCTUATION).split("\n"), start=1)
    skipped = [at for at, line in lines if re.search(r"\d", line) and not _ROW.match(line)]
    why = f" (line {skipped[-1]} has something else, and is not counted)" if skipped else ""
    return f"holds {count} numbers{why}"


def numbers(tokens: Sequence[str]) -> Array:
    """As int64 if they are all written as integers, and else as float64."""
    for dtype in (np.int64, np.float64):
        try:
            return np.array(tokens, dtype)
        except (ValueError, OverflowError):
            continue
    return np.array([_c_literal(token) for token in tokens], np.float64)


def _c_literal(token: str) -> float:
    if "x" in token:
        return float.fromhex(token[:24])
    return float(token if "inf" in token else token.removesuffix("f"))


def rounding_of(tokens: Sequence[str]) -> tuple[float, float]:
    """The largest relative and absolute errors that printing may have added.

    Numbers such as 0.5 and 2 are taken to be exact, since nobody prints with so few digits.
    """
    places, digits, widths = 0, 0, set()
    for token in tokens[:: len(tokens) // _SAMPLES + 1]:
        if "n" in token or "x" in token:
            continue
        mantissa, _, exponent = token.removesuffix("f").partition("e")
        decimals = len(mantissa.partition(".")[2])
        places = max(places, decimals - int(exponent[:5] or 0))
        digits = max(digits, len(mantissa.replace(".", "").lstrip("+-0")))
        widths.add(-1 if exponent else decimals)
    is_fixed_point = len(widths) == 1 and -1 not in widths
    relative = 5 * 10.0**-digits if digits > 2 and not is_fixed_point else 0.0
    return relative, 0.5 * 10.0**-places if places > 1 else 0.0
