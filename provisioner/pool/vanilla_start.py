"""Turns a schedd's START_VANILLA_UNIVERSE into a requirement of its jobs. Runs in a worker.

The schedd evaluates it with the ads JOB, SLOT, OWNER and SCHEDD. A clause that we cannot evaluate is taken
to be true, so no job goes without a pilot because of a guess.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache

import classad2

from provisioner.expressions import all_of, clauses, one_line
from provisioner.pool import ads
from provisioner.pool.syntax import syntax_error

NAME = "START_VANILLA_UNIVERSE"
_REFERENCE = re.compile(r'"(?:[^"\\]|\\.)*"|(?<![\w.])(job|slot|owner)\s*\.\s*(\w+)', re.IGNORECASE)
# Grouping a queue by one of these would give nearly every job a class of its own.
_UNIQUE = frozenset({"clusterid", "procid", "globaljobid", "qdate", "enteredcurrentstatus"})


def _references(clause: str) -> Iterator[tuple[str, str]]:
    return ((found[1].lower(), found[2]) for found in _REFERENCE.finditer(clause) if found[1])


def usable_clauses(text: str) -> tuple[str, ...]:
    if syntax_error(text):  # the schedd ignores it too
        return ()

    def is_usable(clause: str) -> bool:
        others = ads.references(_REFERENCE.sub("0", clause))
        return not others and not _UNIQUE & {name.lower() for name in job_attributes([clause])}

    return tuple(filter(is_usable, clauses(one_line(text))))


def job_attributes(start: Sequence[str]) -> list[str]:
    return [name for clause in start for scope, name in _references(clause) if scope == "job"]


def reads_owner(start: Sequence[str]) -> bool:
    return any(scope == "owner" for clause in start for scope, _ in _references(clause))


def for_owner(start: tuple[str, ...], owner: Mapping[str, str] | None) -> tuple[str, str]:
    """A clause that refuses all of this owner's jobs, or else what each job and its slot must meet."""
    return _for_owner(start, tuple(owner.items()) if owner else None)


@lru_cache(maxsize=1024)
def _for_owner(start: tuple[str, ...], owner: tuple[tuple[str, str], ...] | None) -> tuple[str, str]:
    def rewritten(found: re.Match[str]) -> str:
        if not found[1]:
            return found[0]
        if found[1].lower() == "owner":
            return dict(owner or ()).get(found[2].lower(), "undefined")
        return f"{'MY' if found[1].lower() == 'job' else 'TARGET'}.{found[2]}"

    required = []
    for clause in start:
        scopes = {scope for scope, _ in _references(clause)}
        if "owner" in scopes and owner is None:
            continue
        text = _REFERENCE.sub(rewritten, clause)
        if scopes - {"owner"}:
            required.append(text)
        elif classad2.ExprTree(f"({text}) ? true : false").eval() is not True:
            return clause, ""
    return "", all_of(*required) if required else ""


def with_requirement(attributes: Mapping[str, str], required: str) -> dict[str, str]:
    """It is named in the Requirements, so that a verdict of no names the schedd's rule."""
    requirements = f"({attributes.get('requirements', 'true')}) && MY.{NAME}"
    return {**attributes, NAME.lower(): required, "requirements": requirements}
