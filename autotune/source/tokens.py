"""Enough of C's and C++'s lexical rules to tell code from comments, strings and directives."""

from __future__ import annotations

import bisect
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

LINE_END = re.compile(r"\r\n|\n|\r")

_CONTINUATION = re.compile(r"\\[ \t]*(?:\r\n|\n|\r)")  # Compilers forgive blanks after the backslash.
_TOKEN = re.compile(
    r"""
      (?P<newline> \r\n | \n | \r )
    | (?P<comment> //[^\r\n]* | /\*.*?(?:\*/|\Z) )
    | (?P<literal> (?:u8|[uUL])? R"(?P<tag>[^\s()\\]{0,16})\(.*?(?:\)(?P=tag)"|\Z)
                 | (?:u8|[uUL])? (?: "(?:\\.|[^"\\\r\n])*" | '(?:\\.|[^'\\\r\n])*' )
                 | \.?\d (?: [eEpP][+-] | '?\w | \. )* )
    | (?P<name> [\w$]+ )
    | (?P<unclosed> ["'][^\r\n]* )
    | (?P<mark> :: | -> | << | [<>=!]= | [^\s\ufeff] )
    """,
    re.VERBOSE | re.DOTALL,
)
_CLOSER = {"(": ")", "[": "]", "{": "}"}


class Token(NamedTuple):
    """`text` has its continued lines joined. `start` and `end` are offsets in the text as it was given."""

    kind: str
    text: str
    start: int
    end: int


def tokenize(text: str) -> Iterator[Token]:
    joints, removed = [0], [0]
    for continuation in _CONTINUATION.finditer(text):
        joints.append(continuation.start() - removed[-1])
        removed.append(removed[-1] + len(continuation[0]))

    def unjoined(offset: int) -> int:
        return offset + removed[bisect.bisect_right(joints, offset) - 1]

    for match in _TOKEN.finditer(_CONTINUATION.sub("", text)):
        yield Token(match.lastgroup or "", match[0], unjoined(match.start()), unjoined(match.end() - 1) + 1)


class Code:
    """Tokens without comments, and the brackets among them."""

    def __init__(self, tokens: Sequence[Token]) -> None:
        self.tokens = tokens
        self._partner: dict[int, int] = {}
        # A stack for each kind, since the branches of an #if often leave braces unbalanced.
        waiting: dict[str, list[int]] = {closer: [] for closer in _CLOSER.values()}
        for at, token in enumerate(tokens):
            if token.text in _CLOSER:
                waiting[_CLOSER[token.text]].append(at)
            elif waiting.get(token.text):
                self._partner[waiting[token.text].pop()] = at

    def text(self, at: int) -> str:
        return self.tokens[at].text if 0 <= at < len(self.tokens) else ""

    def kind(self, at: int) -> str:
        return self.tokens[at].kind if 0 <= at < len(self.tokens) else ""

    def after(self, at: int) -> int:
        """The position after this token, or after the brackets or template arguments that it opens."""
        if self.text(at) == "<" and self.kind(at - 1) == "name":
            return self._end_of_template(at) + 1
        return self._partner.get(at, at) + 1

    def end_of_expression(self, at: int) -> int:
        while self.text(at) not in ("", ",", ";", ")", "]", "}"):
            at = self.after(at)
        return at

    def _end_of_template(self, opening: int) -> int:
        """`opening` itself if it is a comparison, as in `A = m < n, B = m > n`."""
        at, depth = opening, 0
        while (text := self.text(at)) not in ("", "=", ";", ")", "]", "}"):
            depth += (text == "<") - (text == ">")
            if depth == 0:
                return at
            at = self._partner.get(at, at) + 1
        return opening
