"""Edits of MLIR text that leave its syntax whole, and so get past the parser."""

import re

from tests.fuzz.damage import Editor, edit_list, other_number

TENSOR = r"tensor<[^>]*"
BEFORE_A_SIZE = r"(?:(?<=tensor<)|(?<=\dx))"
INTEGER = r"(?<![\w%#^.@-])-?\d+(?![\w.])"
FLOAT = r"-?\d+\.\d+(?:[eE][-+]\d+)?"
FLOATS = ["0.0", "-0.0", "1.0", "-1.0", "0.5", "6.0", "1.0e-44", "3.0e+38", "1.0e+999"]
ELEMENTS = ["i1", "i4", "i8", "ui8", "i16", "i32", "ui32", "i48", "i64"]
ELEMENTS += ["f16", "bf16", "f32", "f64"]


def replace_one(pattern, change, lines, rng):
    """`change` gets the text of one match, and gives its replacement."""
    if found := [(at, x) for at, line in enumerate(lines) for x in re.finditer(pattern, line)]:
        at, x = rng.choice(found)
        lines[at] = lines[at][: x.start()] + change(x[0]) + lines[at][x.end() :]


def replace_all(pattern, new, lines):
    """A constant whose type changes becomes one number, which suits any shape."""

    def splat(found):
        number = {"f": "0.5", "b": "0.5"}.get(found[2][0], "true" if found[2] == "i1" else "0")
        return f"dense<{number}>{found[1]}"

    for at, line in enumerate(lines):
        lines[at] = re.sub(pattern, new, line)
        if re.findall(TENSOR, lines[at]) != re.findall(TENSOR, line):
            lines[at] = re.sub(r"dense<[^>]*>( : tensor<(?:\d+x)*(\w+)>)", splat, lines[at])


def any_match(pattern, lines, rng):
    return rng.choice(re.findall(pattern, "\n".join(lines)) or ["1"])


class MlirText(Editor):
    """The tree is a list of lines. `synonyms` are groups of words that may replace each other."""

    def __init__(self, synonyms):
        self.synonyms = [*synonyms, ["true", "false"]]

    def parse(self, content):
        return content.decode().splitlines()

    def write(self, lines):
        return "\n".join([*lines, ""]).encode()

    def resize(self, lines, found, rng):
        """One size changes in every type, and sometimes in the attributes that repeat it."""
        old = any_match(rf"{BEFORE_A_SIZE}\d+(?=x)", lines, rng)
        new = "?" if rng.random() < 0.2 else str(abs(other_number(int(old), rng)))
        replace_all(rf"{BEFORE_A_SIZE}{old}(?=x)", new, lines)
        if new != "?" and rng.random() < 0.5:
            replace_all(rf"(?<=[ \[:]){old}(?=[,\]>:])", new, lines)

    def retype(self, lines, found, rng):
        old = any_match(r"(?<=[<x])(?:u?i|b?f)\d+(?=>)", lines, rng)
        alike = [x for x in ELEMENTS if ("f" in x) == ("f" in old) or rng.random() < 0.2]
        replace_all(rf"(?<=[<x]){old}(?=>)", rng.choice(alike), lines)

    def reshape(self, lines, found, rng):
        """One type changes wherever it stands."""
        *sizes, element = (old := any_match(TENSOR, lines, rng)).removeprefix("tensor<").split("x")
        edit_list(sizes, rng)
        replace_all(re.escape(f"{old}>"), f"tensor<{'x'.join([*sizes, element])}>", lines)

    def integer(self, lines, found, rng):
        replace_one(INTEGER, lambda old: str(other_number(int(old), rng)), lines, rng)

    def constant(self, lines, found, rng):
        def with_other_byte(digits):
            at = rng.randrange(len(digits) // 2) * 2
            return digits[:at] + rng.choice(["00", "01", "7F", "80", "FF"]) + digits[at + 2 :]

        replace_one(FLOAT, lambda _: rng.choice(FLOATS), lines, rng)
        replace_one(r"(?<=0x)(?:[0-9A-F]{2})+\b", with_other_byte, lines, rng)

    def items(self, lines, found, rng):
        """Those of a list or of a dictionary of attributes."""

        def edited(text):
            edit_list(items := text.split(", "), rng)
            return ", ".join(items)

        replace_one(r"(?<=[\[{(])[^][{}()]+(?=[\]})])|(?<=i64: )[^>]+", edited, lines, rng)

    def operator(self, lines, found, rng):
        """Also the name of a direction, a mode or a flag."""
        text = "\n".join(lines)
        present = [(x, group) for group in self.synonyms for x in group if x in text]
        if present:
            old, group = rng.choice(present)
            replace_one(rf"\b{re.escape(old)}\b", lambda _: rng.choice(group), lines, rng)

    def operand(self, lines, found, rng):
        replace_one(r"%\w+(?![\w:]| =)", lambda _: any_match(r"%\w+", lines, rng), lines, rng)

    def line(self, lines, found, rng):
        at = rng.randrange(len(lines))
        lines[at : at + 1] = rng.choice([[], [lines[at]] * 2, [rng.choice(lines)]])

    def edits(self):
        often = self.resize, self.retype, self.integer, self.constant, self.operator
        return *often * 2, self.reshape, self.items, self.operand, self.line
