"""Enough of C's and C++'s rules to find the constants that a file defines, and where their values are."""

import bisect
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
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
    """A token. `text` has continued lines joined. `start` and `end` are offsets in the original text."""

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
        """The position of the closing `>`, or `opening` itself for a comparison, as in `A = m < n, B = m > n`."""
        at, depth = opening, 0
        while (text := self.text(at)) not in ("", "=", ";", ")", "]", "}"):
            depth += (text == "<") - (text == ">")
            if depth == 0:
                return at
            at = self._partner.get(at, at) + 1
        return opening


_CONSTANT = ("const", "constexpr")
_ANNOTATIONS = ("__attribute__", "__declspec", "__align__", "alignas", "_Alignas", "decltype", "typeof", "__typeof__")
_IN_A_TYPE = ("::", "*", "&", "#")


@dataclass(frozen=True)
class Definition:
    """A constant's definition. Its value is `text[start:end]`."""

    name: str
    line: int
    start: int
    end: int
    problem: str = ""  # Why it cannot be rewritten, if it cannot.


def find_definitions(text: str) -> list[Definition]:
    """The definitions in a file, in order. Definitions in comments and under `#if 0` are left out."""
    line_starts = [0, *(match.end() for match in LINE_END.finditer(text))]
    found: dict[int, Definition] = {}

    def add(name: Token, value: Sequence[Token], problem: str, empty_at: int = 0) -> None:
        start, end = (value[0].start, value[-1].end) if value else (empty_at, empty_at)
        found[name.start] = Definition(name.text, bisect.bisect_right(line_starts, name.start), start, end, problem)

    tokens: list[Token] = []
    for line in _live_lines(text):
        # A directive leaves its "#" among the code, to show where it interrupts a declaration.
        tokens += line[:1] if line[0].text == "#" else line
        if [token.text for token in line[:2]] == ["#", "define"] and len(line) > 2:
            add(line[2], line[3:], _macro_problem(line[2], line[3:], text))
    code = Code(tokens)
    for at, token in enumerate(tokens):
        if token.text in _CONSTANT and _is_in_a_statement(code, at):
            for name, first, last in _initialisers(code, at):
                is_split = any(part.text == "#" for part in tokens[first:last])
                problem = "has a preprocessor directive inside its value" if is_split else ""
                add(tokens[name], tokens[first:last], problem, empty_at=tokens[first - 1].end)
    return [found[start] for start in sorted(found)]


def _live_lines(text: str) -> Iterator[list[Token]]:
    is_off: list[bool] = []  # For each open #if, whether its present branch is an `#if 0`.
    line: list[Token] = []
    for token in tokenize(f"{text}\n\n"):  # Two, in case the last line is continued.
        if token.kind not in ("newline", "comment"):
            line.append(token)
        elif token.kind == "newline" and line:
            words = [part.text for part in line[1:4]] if line[0].text == "#" else []
            directive = words[0] if words else ""
            if directive.startswith(("el", "endif")):
                del is_off[-1:]
            if directive.startswith(("if", "el")):
                is_off.append(words[1:] == ["0"])
            if not any(is_off):
                yield line
            line = []


def _macro_problem(name: Token, value: Sequence[Token], text: str) -> str:
    if not value:
        return "is defined with no value to replace"
    is_adjacent = text[name.end : value[0].start].strip("\\\r\n") == ""
    return "is a function-like macro" if value[0].text == "(" and is_adjacent else ""


def _is_in_a_statement(code: Code, at: int) -> bool:
    """Whether a token is in a statement, and not in a parameter list, where `const int n = 4` is a default."""
    while code.kind(at) == "name" or code.text(at) in ("::", "*", "&"):
        at -= 1
    return code.text(at) not in ("(", "<", ",", "=")


def _initialisers(code: Code, at: int) -> list[tuple[int, int, int]]:
    """For each name in a declaration, its position and the range of its value. Empty if this is no declaration."""
    found = []
    while True:
        name, at = _declarator(code, at)
        if name is None:
            return []
        if code.text(at) == "=":
            found.append((name, at + 1, at := code.end_of_expression(at + 1)))
        # Only a literal tells `const int n(4);` from the declaration of a function.
        elif code.text(at) == "{" or (code.text(at) == "(" and code.kind(at + 1) == "literal"):
            found.append((name, at + 1, (at := code.after(at)) - 1))
        if code.text(at) != ",":
            return found if code.text(at) == ";" else []
        at += 1


def _declarator(code: Code, at: int) -> tuple[int | None, int]:
    """Skip a type and a name. Returns the positions of the name and of the token after it."""
    name = None
    while code.kind(at) == "name" or code.text(at) in (*_IN_A_TYPE, "<", "["):
        if code.text(at) in _ANNOTATIONS:
            at += 1
        elif code.kind(at) == "name":
            name = None if code.text(at) in _CONSTANT else at
        at = code.after(at)
    return name, at
