"""Rewrites the values of some constants in a file, and keeps all its other bytes."""

import difflib
import itertools
import numbers
import re
from collections.abc import Iterable, Mapping

from autotune.base.errors import suggestion
from autotune.base.text import decode_text
from autotune.source.c_parser import LINE_END, Definition, find_definitions, tokenize

_PARAMETER = re.compile(r"([\w$]+)(?:@([0-9]{1,9}))?")
_LINE = re.compile(r"[^\r\n]*(?:\r\n|\n|\r)|[^\r\n]+")


class Header:
    """A file to rewrite. `parameters` pair each `NAME` or `NAME@LINE` with its values. Bad ones raise `ValueError`."""

    def __init__(self, name: str, content: bytes, parameters: Iterable[tuple[str, Iterable[object]]]) -> None:
        self._name = name
        self._text, self._encoding = decode_text(content, wide=b"\0" in content[:4096])
        if "\0" in self._text[:1024]:
            raise ValueError(f"{name} is not a text file: it has NUL bytes, and is not UTF-16 or UTF-32")
        self._targets: dict[str, Definition] = {}
        definitions = find_definitions(self._text)
        for parameter, values in parameters:
            self._targets[parameter] = self._choose(parameter, definitions)
            for value in values:
                self._require_writable(parameter, value)
        self._targets = dict(sorted(self._targets.items(), key=lambda target: target[1].start))
        for (first, earlier), (second, later) in itertools.pairwise(self._targets.items()):
            if later.start <= earlier.end:
                raise ValueError(f"{first} and {second} are the same value, at line {later.line} of {name}")

    def content(self, config: Mapping[str, object]) -> bytes:
        return self._rewritten(config).encode(self._encoding)

    def diff(self, config: Mapping[str, object]) -> str:
        before, after = _LINE.findall(self._text), _LINE.findall(self._rewritten(config))
        lines = difflib.unified_diff(before, after, self._name, self._name)
        return "".join(line if line[-1] in "\r\n" else f"{line}\n\\ No newline at end of file\n" for line in lines)

    def _rewritten(self, config: Mapping[str, object]) -> str:
        text, done = self._text, 0
        pieces: list[str] = []
        for parameter, target in self._targets.items():
            if parameter in config:
                # In `#define A-1`, nothing else would separate the new value from the name.
                space = " " if text.endswith(target.name, 0, target.start) else ""
                comments = _comments_in(text[target.start : target.end])
                pieces += text[done : target.start], space, spell(config[parameter]), comments
                done = target.end
        return "".join([*pieces, text[done:]])

    def _choose(self, parameter: str, definitions: list[Definition]) -> Definition:
        if not (parsed := _PARAMETER.fullmatch(parameter)):
            raise ValueError(f"{parameter!r} is not the name of a constant; write NAME or NAME@LINE")
        name, line = parsed.groups()
        if not (named := [each for each in definitions if each.name == name]):
            usable = list(dict.fromkeys(each.name for each in definitions if not each.problem))
            hint = suggestion(name, usable)
            raise ValueError(
                f"{self._name} has no #define, constexpr or const that gives {name} a value, outside comments and "
                f"#if 0. {hint if len(hint) <= 300 else ''}".rstrip()
            )
        chosen = [each for each in named if line is None or each.line == int(line)]
        lines = ", ".join(str(each.line) for each in named)
        if not chosen:
            raise ValueError(f"{self._name} does not define {name} at line {line}, but at: {lines}")
        if len(chosen) > 1:
            is_one_line = chosen[0].line == chosen[-1].line
            advice = "give each a line of its own" if is_one_line else f"pick one, as in {name}@{chosen[0].line}=..."
            raise ValueError(f"{self._name} defines {name} {len(named)} times, at lines {lines}; {advice}")
        if chosen[0].problem:
            raise ValueError(f"{name}, at line {chosen[0].line} of {self._name}, {chosen[0].problem}")
        return chosen[0]

    def _require_writable(self, parameter: str, value: object) -> None:
        if not isinstance(value, (str, numbers.Real)):
            raise TypeError(f"the values of {parameter} must be numbers, or strings of source text; got {value!r}")
        if not isinstance(value, str):
            return
        kinds = {token.kind for token in tokenize(value)}
        if not kinds or kinds & {"comment", "unclosed"} or LINE_END.search(value) or value.rstrip().endswith("\\"):
            raise ValueError(
                f"{parameter} cannot be {value!r}: a value is one line, not empty, with no comment or open quote"
            )
        try:
            value.encode(self._encoding)
        except UnicodeEncodeError:
            raise ValueError(f"{parameter} cannot be {value!r}: {self._name} is read as {self._encoding}") from None


def spell(value: object) -> str:
    return str(int(value) if isinstance(value, bool) else value)  # C has `true` only with a header.


def _comments_in(value: str) -> str:
    """The comments inside an expression, to follow the value that replaces it."""
    kept = ""
    for comment in tokenize(value):
        if comment.kind == "comment":
            ending = LINE_END.match(value, comment.end) if comment.text.startswith("//") else None
            kept += f" {value[comment.start : comment.end]}{ending[0] if ending else ''}"
    return kept
