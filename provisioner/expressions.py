"""ClassAd expressions as text. The bindings evaluate them, but offer no syntax tree."""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache

_TOKEN = re.compile(
    r"""(?P<comment>//[^\n]*|/\*.*?\*/)
      | (?P<string>"(?:[^"\\]|\\.)*")
      | (?P<name>[A-Za-z_]\w*|'(?:[^'\\]|\\.)*')
      | (?P<number>\d[\w.]*)
      | (?P<space>\s+)
      | (?P<symbol>==|=\?=|=!=|&&|\|\||.)""",
    re.VERBOSE | re.DOTALL | re.ASCII,
)
_KEYWORDS = frozenset({"true", "false", "undefined", "error", "is", "isnt"})
_SCOPES = frozenset({"my", "target"})


def literal(value: str | bool | int | float) -> str:
    """The ClassAd text of a value. A string is escaped, so it can never become an expression."""
    if not isinstance(value, str):
        return str(value).lower()
    escaped = re.sub(r'["\\]', r"\\\g<0>", value)
    return '"' + re.sub(r"[\x00-\x1f\x7f]", lambda found: f"\\{ord(found[0]):03o}", escaped) + '"'


def list_literal(texts: Iterable[str]) -> str:
    return "{" + ", ".join(map(literal, texts)) + "}"


@lru_cache(maxsize=256)  # every launch passes the same few expressions
def one_line(text: str) -> str:
    """The same expression without comments or line breaks."""
    parts = (" " if token.lastgroup in ("comment", "space") else token[0] for token in _TOKEN.finditer(text))
    return "".join(parts).strip().replace("\n", "\\n").replace("\r", "\\r")


def all_of(*expressions: str | None) -> str:
    parts = [f"({one_line(text)})" for text in expressions if text and text.strip().lower() != "true"]
    return " && ".join(parts) or "true"


def _tokens(text: str) -> list[re.Match[str]]:
    return [token for token in _TOKEN.finditer(text) if token.lastgroup not in ("comment", "space")]


def quoted(name: str) -> str:
    """An attribute's name as ClassAd text."""
    if name.isidentifier() and name.isascii() and name.lower() not in _KEYWORDS:
        return name
    return "'" + re.sub(r"['\\]", r"\\\g<0>", name) + "'"


def _unquoted(word: str) -> str:
    return re.sub(r"\\(['\\])", r"\1", word[1:-1]) if word.startswith("'") else word


def _references(text: str) -> Iterator[tuple[str, str, int, int]]:
    """Scope ("my", "target" or ""), name, start and end of each attribute reference."""
    tokens = _tokens(text)
    words = ["", *(token[0] for token in tokens), "", ""]
    for index, token in enumerate(tokens):
        before, word, after, member = words[index : index + 4]
        if token.lastgroup != "name" or word.lower() in _KEYWORDS or before == "." or after in ("(", "="):
            continue
        if word.lower() not in _SCOPES:
            yield "", _unquoted(word), token.start(), token.end()
        elif after == "." and member:
            yield word.lower(), _unquoted(member), token.start(), tokens[index + 2].end()


def references(text: str) -> list[tuple[str, str]]:
    """Scope and name of each attribute that the expression may read."""
    found = [(scope, name) for scope, name, _, _ in _references(text)]
    if re.search(r"\beval\s*\(|\b(target|my)\s*\[", text, re.IGNORECASE):
        # These read attributes that are named inside strings.
        strings = (token[0][1:-1] for token in _tokens(text) if token.lastgroup == "string")
        found += [(scope, name) for string in strings for scope, name, _, _ in _references(string)]
    return found


def _rescoped(text: str, prefix: str) -> str:
    parts, done = [], 0
    for scope, name, start, end in _references(text):
        if (scope == "target") != bool(prefix) and name.lower() != "currenttime":
            parts.append(f"{text[done:start]}{prefix}{quoted(name)}")
            done = end
    return "".join(parts) + text[done:]


def about_target(text: str) -> str:
    """An expression about a job, rewritten to mean the same in a slot's ad."""
    return _rescoped(text, "TARGET.")


def about_self(text: str) -> str:
    """The reverse: TARGET, as people write it in START, becomes the job itself."""
    return _rescoped(text, "")


def clauses(text: str) -> list[str]:
    """The parts of an expression that must all be true."""
    tokens = _tokens(text)
    words, closers, opened = [token[0] for token in tokens], {}, []
    for index, word in enumerate(words):
        if word in ("(", "[", "{"):
            opened.append(index)
        elif word in (")", "]", "}") and opened:
            closers[opened.pop()] = index
    found, waiting = [], [(0, len(tokens))]
    while waiting:
        start, end = waiting.pop()
        outer, index = [], start  # the tokens outside all brackets
        while index < end:
            outer.append(index)
            index = closers.get(index, index) + 1
        cuts = [index for index in outer if words[index] == "&&"]
        if cuts and not any(words[index] in ("||", "?") for index in outer):
            waiting += reversed(list(zip([start, *(cut + 1 for cut in cuts)], [*cuts, end], strict=True)))
        elif len(outer) == 1 and words[start] == "(" and start in closers:
            waiting.append((start + 1, end - 1))
        else:
            found.append(text[tokens[start].start() : tokens[end - 1].end()] if outer else "")
    return found
