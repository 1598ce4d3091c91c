"""The names of container images, as container runtimes complete them."""

import re
from collections.abc import Iterable
from itertools import product
from typing import NamedTuple

PREFIX = "docker://"
DOCKER_HUB = "docker.io"
LONGEST_REPOSITORY = 255  # with its registry

_LABEL = r"[A-Za-z0-9](?:[A-Za-z0-9-]*[A-Za-z0-9])?"
_REGISTRY = re.compile(rf"(?:{_LABEL}(?:\.{_LABEL})*|\[[0-9A-Fa-f:]+\])(?::[0-9]{{1,5}})?")
_WORD = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_REST = re.compile(
    rf"({_WORD}(?:/{_WORD})*)(?::(\w[\w.-]{{0,127}}))?(?:@(sha256:[0-9a-f]{{64}}|sha512:[0-9a-f]{{128}}))?",
    re.ASCII,
)
_HUB_NAMES = (DOCKER_HUB, "index.docker.io")


class ImageName(NamedTuple):
    """Its parts hold no character that means anything to a shell, or in a ClassAd string."""

    registry: str
    repository: str
    tag: str  # empty only beside a digest
    digest: str

    def __str__(self) -> str:
        return f"{self.registry}/{self.repository}{self._version}"

    @property
    def _version(self) -> str:
        return f":{self.tag}" * bool(self.tag) + f"@{self.digest}" * bool(self.digest)

    @property
    def pulled(self) -> str:
        """What a runtime pulls. It ignores a tag beside a digest, so such a tag proves nothing."""
        return str(self._replace(tag="") if self.digest else self)

    def is_allowed(self, patterns: Iterable[str]) -> bool:
        return any(re.fullmatch(pattern, self.pulled) for pattern in patterns)

    def spellings(self) -> list[str]:
        """Every text that `parse` turns into this name, with its prefix."""
        registries = [f"{name}/" for name in _HUB_NAMES] + [""] if self.registry == DOCKER_HUB else []
        parts = product(
            registries or [f"{self.registry}/"],
            (self.repository, self.repository.removeprefix("library/")),
            (self._version, ""),
        )
        texts = dict.fromkeys(PREFIX + "".join(each) for each in parts)
        return [text for text in texts if parse(text) == self]


def parse(text: str) -> ImageName | None:
    """None if no runtime would accept it."""
    if len(text) > 1000:
        return None
    text = text.removeprefix(PREFIX)
    first, slash, rest = text.partition("/")
    names_registry = slash and (first == "localhost" or first != first.lower() or re.search("[.:]", first))
    registry, rest = (first, rest) if names_registry else (DOCKER_HUB, text)
    if not (_REGISTRY.fullmatch(registry) and (found := _REST.fullmatch(rest))):
        return None
    repository, tag, digest = found.groups("")
    if registry in _HUB_NAMES:
        registry, repository = DOCKER_HUB, repository if "/" in repository else f"library/{repository}"
    if len(f"{registry}/{repository}") > LONGEST_REPOSITORY:
        return None
    return ImageName(registry, repository, tag or ("" if digest else "latest"), digest)
