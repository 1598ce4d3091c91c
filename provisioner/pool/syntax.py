"""Checks the syntax of the operator's expressions. Parsing evaluates nothing, so it needs no worker."""

import classad2

LONGEST = 20_000


def syntax_error(text: str) -> str | None:
    if len(text) > LONGEST:
        return f"the expression has {len(text)} characters; shorten it to at most {LONGEST}"
    try:
        if "\0" not in text:
            classad2.ExprTree(text)
            classad2.ExprTree(f"({text}\n)")
            return None
    except (classad2.ClassAdException, ValueError):
        pass
    return f"{text!r} is not a ClassAd expression; check its brackets, and put strings in double quotes"
