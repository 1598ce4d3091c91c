"""ClassAd expressions as text. The bindings evaluate them, but offer no syntax tree."""

import re
from collections.abc import Iterator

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
    """The ClassAd text of a value. Strings stay strings, whatever they hold."""
    if not isinstance(value, str):
        return str(value).lower()
    escaped = re.sub(r'["\\]', r"\\\g<0>", value)
    return '"' + re.sub(r"[\x00-\x1f\x7f]", lambda found: f"\\{ord(found[0]):03o}", escaped) + '"'


def one_line(text: str) -> str:
    """The same expression without comments or line breaks."""
    parts = (" " if token.lastgroup in ("comment", "space") else token[0] for token in _TOKEN.finditer(text))
    return "".join(parts).strip().replace("\n", "\\n").replace("\r", "\\r")


def all_of(*expressions: str | None) -> str:
    parts = [f"({one_line(text)})" for text in expressions if text and text.strip().lower() != "true"]
    return " && ".join(parts) or "true"


def _tokens(text: str) -> list[re.Match[str]]:
    return [token for token in _TOKEN.finditer(text) if token.lastgroup not in ("comment", "space")]


def _references(text: str) -> Iterator[tuple[str, str, int, int]]:
    """Scope ("my", "target" or ""), name, start and end of each attribute reference."""
    tokens = _tokens(text)
    words = ["", *(token[0] for token in tokens), "", ""]
    for index, token in enumerate(tokens):
        before, word, after, member = words[index : index + 4]
        if token.lastgroup != "name" or word.lower() in _KEYWORDS or before == "." or after in ("(", "="):
            continue
        if word.lower() not in _SCOPES:
            yield "", word.strip("'"), token.start(), token.end()
        elif after == "." and member:
            yield word.lower(), member.strip("'"), token.start(), tokens[index + 2].end()


def references(text: str) -> list[tuple[str, str]]:
    """Scope and name of each attribute that the expression may read."""
    found = [(scope, name) for scope, name, _, _ in _references(text)]
    if re.search(r"\beval\s*\(|\b(target|my)\s*\[", text, re.IGNORECASE):
        # These read attributes that are named inside strings.
        strings = (token[0][1:-1] for token in _tokens(text) if token.lastgroup == "string")
        found += [(scope, name) for string in strings for scope, name, _, _ in _references(string)]
    return found


def about_target(text: str) -> str:
    """An expression about a job, rewritten to mean the same in a slot's ad."""
    for scope, name, start, end in reversed(list(_references(text))):
        if scope != "target" and name.lower() != "currenttime":
            text = f"{text[:start]}TARGET.{name if name.isidentifier() else repr(name)}{text[end:]}"
    return text


def clauses(text: str) -> list[str]:
    """The parts of an expression that must all be true."""
    text = text.strip()
    depth, cuts, closed_at = 0, [], None
    for token in _tokens(text):
        if token.lastgroup != "symbol":
            continue
        depth += (token[0] in "([{") - (token[0] in ")]}")
        if depth == 0 and closed_at is None:
            closed_at = token.end()
        if depth == 0 and token[0] in ("||", "?"):
            return [text]
        if depth == 0 and token[0] == "&&":
            cuts.append(token.start())
    if cuts:
        starts = [0, *(cut + 2 for cut in cuts)]
        return [part for a, b in zip(starts, [*cuts, len(text)], strict=True) for part in clauses(text[a:b])]
    return clauses(text[1:-1]) if text.startswith("(") and closed_at == len(text) else [text]
