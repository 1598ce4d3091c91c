#!/.pilot/python/bin/python3 -IS
"""A starter's hook, which gives a job the command that Docker would run for it in this image.

It reads the job's ad, and prints the attributes to change. If it cannot tell the command, the job is held.
"""

from __future__ import annotations

import json
import os
import re
import shutil
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

OVERRIDE = "set docker_override_entrypoint = true to run the executable directly"


class RefusedError(Exception):
    pass


class Image(NamedTuple):
    entrypoint: Sequence[str] = ()
    arguments: Sequence[str] = ()  # Docker's CMD
    error: str = ""  # why these are unknown

    @classmethod
    def read(cls, folder: Path) -> Image:
        """From the files that install-tree has written."""
        try:
            config = json.loads((folder / "image.json").read_bytes()).get("config") or {}
        except ValueError:
            said = (folder / "image.error").read_text(errors="replace").partition("\n")[0]
            # skopeo begins every error with the same words, which blame the image's name.
            said = re.sub(r'^.* msg="(Error parsing image name \S+ )?|\\|"$', "", said)
            return cls(error=said[:400] or "no answer")
        entrypoint = config.get("Entrypoint") or ()
        return cls(() if entrypoint == [""] else entrypoint, config.get("Cmd") or ())

    def problem(self) -> str:
        """Why a job's executable cannot be given to the entrypoint."""
        if self.error:
            return (
                f"the image's entrypoint is unknown, because the pilot cannot ask its registry ({self.error})"
            )
        # ENTRYPOINT without brackets makes such a command. It could succeed without running the job.
        if _ignores_arguments(self.entrypoint):
            return "the image's entrypoint is a shell command that ignores its arguments"
        return ""


def _ignores_arguments(words: Sequence[str]) -> bool:
    """The first word after a shell's script is its $0, so "$@" begins only with the second."""
    shell = next(
        (index for index, word in enumerate(words) if re.fullmatch(r"(.*/)?\w*sh", word)), len(words)
    )
    for index in range(shell + 1, len(words) - 1):
        if re.fullmatch(r"-[a-z]*c[a-z]*", words[index]):
            script = re.sub(r"""("(?:[^"\\]|\\.)*")|'[^']*'""", r"\1", words[index + 1])
            has_name = len(words) > index + 2
            return not re.search(r"\$\{?[@*1]" if has_name else r"\$\{?0", script)
    return False


class Job:
    """An ad as the starter prints it. There, a backslash is an escape only before a quotation mark."""

    def __init__(self, text: str) -> None:
        lines = (line.partition(" = ") for line in text.split("\n"))
        self._values = {name.lower(): value for name, _, value in lines}

    def has(self, name: str) -> bool:
        return self._values.get(name.lower(), "undefined") != "undefined"

    def is_set(self, name: str, *, default: bool = False) -> bool:
        return self._values[name.lower()] not in ("false", "0") if self.has(name) else default

    def text(self, name: str) -> str:
        value = self._values[name.lower()] if self.has(name) else '""'
        if not re.fullmatch(r'"(?:\\"|[^"])*"', value):
            raise RefusedError(f"the job's attribute {name} is an expression; make it a string")
        return value[1:-1].replace('\\"', '"')

    def arguments(self) -> list[str]:
        return _split(self.text("Arguments")) if self.has("Arguments") else self.text("Args").split()

    def variables(self) -> dict[str, str]:
        entries = _split(self.text("Environment")) if self.has("Environment") else self.text("Env").split(";")
        return {name: value for name, _, value in (entry.partition("=") for entry in entries) if name}


def changes(job: Job, image: Image, environment: Mapping[str, str]) -> dict[str, str]:
    directory = Path(environment["_CONDOR_JOB_IWD"])
    executable, arguments, warning = job.text("Cmd"), job.arguments(), ""
    if not executable:
        if image.error:
            raise RefusedError(f"the job has no executable, and {image.problem()}; name an executable")
        if arguments and image.problem():
            raise RefusedError(f"{image.problem()}; name an executable, and {OVERRIDE}")
        if not (words := [*image.entrypoint, *(arguments or image.arguments)]):
            raise RefusedError("neither the job nor its image names a command; name an executable")
    else:
        has_sandbox = directory == Path(environment["_CONDOR_SCRATCH_DIR"])
        if has_sandbox and job.is_set("TransferExecutable", default=True):
            executable = f"./{Path(executable).name}"
        words = [executable, *arguments]
        if job.is_set("DockerOverrideEntrypoint"):
            pass
        elif not (problem := image.problem()):
            words = [*image.entrypoint, *words]
            if image.entrypoint and job.has("ContainerImage"):  # under Apptainer, it would run directly
                warning = f"the executable is given to the image's entrypoint {words[0]}; {OVERRIDE}"
        elif job.has("ContainerImage"):  # such a job may run under Apptainer, which also skips the entrypoint
            warning = f"the executable runs directly: {problem}"
        else:
            raise RefusedError(f"{problem}; {OVERRIDE}")
    program = _find(words[0], directory, job.variables().get("PATH", environment["PILOT_JOB_PATH"]))
    found = {"Cmd": _string(program), "TransferExecutable": "false", "Arguments": _string(_join(words[1:]))}
    return {**found, "HookStatusMessage": _string(warning)} if warning else found


def _find(name: str, directory: Path, path: str) -> str:
    if "/" in name or shutil.which(directory / name):
        return str(directory / name)
    if found := shutil.which(name, path=path):
        return str(directory / found)
    raise RefusedError(
        f"there is no program {name} in the job's directory or on its PATH ({path}); check the name"
    )


def _split(text: str) -> list[str]:
    """HTCondor's syntax for arguments and variables: inside single quotes, two of them stand for one."""
    quoted = r"'((?:[^']|'')*)'"
    words = (word[0] for word in re.finditer(rf"(?:{quoted}|[^ \t\r\n'])+", text))
    return [re.sub(quoted, lambda part: part[1].replace("''", "'"), word) for word in words]


def _join(words: Iterable[str]) -> str:
    return " ".join("'" + word.replace("'", "''") + "'" for word in words)


def _string(text: str) -> str:
    """The starter reads strings that have no escapes. The text inside eval() may have them."""
    body = re.sub(rb'[^ -~]|["\\]', lambda byte: b"\\%03o" % byte[0][0], os.fsencode(text)).decode()
    return f'eval("\\"{body}\\"")' if "\\" in body else f'"{body}"'


def hold(reason: str) -> str:
    """What a hook prints to have its job held."""
    return f"HookStatusCode = 1\nHookStatusMessage = {_string(' '.join(reason.split()))}\n"


def answer(ad: str, image: Image, environment: Mapping[str, str]) -> str:
    try:
        attributes = changes(Job(ad), image, environment)
    except RefusedError as error:
        return hold(str(error))
    return "".join(f"{name} = {value}\n" for name, value in attributes.items())


if __name__ == "__main__":
    print(answer(os.fsdecode(sys.stdin.buffer.read()), Image.read(Path("/.pilot")), os.environ), end="")
