"""Checks the syntax of the operator's expressions. Parsing evaluates nothing, so it needs no worker."""

import classad2

LONGEST = 20_000


def parses(text: str) -> bool:
    try:
        classad2.ExprTree(text)
    except (classad2.ClassAdException, ValueError):
        return False
    return True


def syntax_error(text: str) -> str | None:
    if len(text) > LONGEST:
        return f"the expression has {len(text)} characters; shorten it to at most {LONGEST}"
    if "\0" not in text and parses(text) and parses(f"({text}\n)"):
        return None
    return f"{text!r} is not a ClassAd expression; check its brackets, and put strings in double quotes"
