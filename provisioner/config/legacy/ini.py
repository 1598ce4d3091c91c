"""Reads the legacy INI syntax. It corrects common mistakes that the legacy provisioner misread."""

import configparser
import difflib
import re
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path

from provisioner.config.loading import SettingsError, read_text

DEFAULT = "DEFAULT"
LONGEST_VALUE = 100_000
_BACKEND = (
    "condor_host app_name additional_requirements max_pods_per_cluster max_submit_pods_per_cluster"
    " priority_class priority_class_cpu priority_class_gpu labels_dict envs_dict pvc_volumes_dict"
)
_IDENTITY = "namespace k8s_domain force_k8s_namespace_matching apptainer"
KEYS = {
    "k8s": f"{_BACKEND} {_IDENTITY} k8s_image k8s_image_pull_policy service_account_name tolerations_list"
    " node_selectors_dict node_affinity_dict annotations_dict config_volumes_dict resources_dict"
    " k8s_job_ttl request_fuse storage_mbs use_large_limit"
    " trial_pods backoff_unclaimed_exits backoff_time backoff_max_time",
    "lancium": f"{_BACKEND} lancium_image lancium_job_ttl",
    "htcondor": f"{_IDENTITY} condor_host app_name additional_requirements schedd_whitelist_regexp",
    DEFAULT: "sleep_time",
}
_KNOWN = {key for keys in KEYS.values() for key in keys.split()}
_FREE_TEXT = ("envs_dict", "annotations_dict")
_ZERO_WIDTH_SPACES = re.compile("[\u200b\ufeff]")  # left in the text by copy and paste, or by joining files
_TYPOGRAPHY = str.maketrans("\u201c\u201d\u00a0", '"" ')


class Ini:
    def __init__(self, paths: Sequence[Path]) -> None:
        self.notes: list[str] = []
        self.problems: list[str] = []
        self._used: set[tuple[str, str]] = set()
        self._sections: dict[str, dict[str, str]] = {}
        for path in paths:
            for name, values in self._parse(path).items():
                self._sections.setdefault(name, {}).update(values)
        keys = {key for values in self._sections.values() for key in values}
        if not keys & _KNOWN:
            problem = "has none of the legacy provisioner's keys, such as k8s_image; is it the right file?"
            raise SettingsError(paths[-1], [problem])
        if {"k8s", "lancium"} <= self._sections.keys():
            problem = "has both [k8s] and [lancium]; import a copy with each, and join their [backends]"
            raise SettingsError(paths[-1], [problem])
        lancium = "lancium" in self._sections or ("lancium_image" in keys and "k8s" not in self._sections)
        self.backend = "lancium" if lancium else "k8s"

    def _parse(self, path: Path) -> dict[str, dict[str, str]]:
        text = textwrap.dedent(_ZERO_WIDTH_SPACES.sub("", read_text(path)))
        # `_raw` applies [DEFAULT] itself, so that we know in which section each key was written.
        parser = configparser.ConfigParser(interpolation=None, default_section="\n")
        try:
            parser.read_file(self._tidied(self._joined(text.split("\n"))))
        except configparser.Error as error:
            raise SettingsError(path, [_syntax_problem(error, text)]) from None
        return {name: dict(parser[name]) for name in parser.sections()}

    def _joined(self, lines: list[str]) -> Iterator[str]:
        """Joins a line that ends in a backslash to the next. Adds empty lines to keep the line numbers."""
        parts: list[str] = []
        for line in (*lines, ""):
            if line.lstrip().startswith(("#", ";")):
                yield ""
                continue
            line = line.strip() if parts else line.rstrip()
            parts.append(line.removesuffix("\\"))
            if line.endswith("\\"):
                self.notes.append(
                    "a line that ends in a backslash is joined to the next;"
                    " the legacy provisioner kept the backslash"
                )
            else:
                yield from ("".join(parts), *[""] * (len(parts) - 1))
                parts = []

    def _tidied(self, lines: Iterator[str]) -> Iterator[str]:
        continues = False  # after a comma or an operator, an indented line is part of the value
        for line in lines:
            yield line if continues and line[:1].isspace() else self._tidy(line)
            if line.strip():
                continues = line.endswith((",", "&&", "||"))

    def _tidy(self, line: str) -> str:
        if header := re.fullmatch(r"\s*\[\s*(\w+)\s*\]\s*(?:[#;].*)?", line):
            name = DEFAULT if header[1].upper() == DEFAULT else header[1].lower()
            if name in KEYS and not line.lstrip().startswith(f"[{name}]"):
                self.notes.append(
                    f"{line.strip()} is read as [{name}]; the legacy provisioner ignored the whole section"
                )
            return f"[{name}]"
        indented = re.match(r"\s+(\w+)\s*[=:]", line)
        if indented and indented[1].lower() in _KNOWN:
            self.notes.append(
                f"{indented[1]} is indented, and is read as a key; the legacy provisioner read a line that"
                " is indented more than the key above as part of that key's value"
            )
            return line.lstrip()
        return line

    def _raw(self, section: str, key: str) -> str | None:
        for name in (section, DEFAULT):
            if key in self._sections.get(name, {}):
                self._used |= {(name, key), (DEFAULT, key)}
                return self._sections[name][key]
        return None

    def _expanded(self, section: str, key: str, done: dict[str, str | None]) -> str:
        """As configparser interpolates, but with a bound on the result's length."""
        if key in done:
            if (known := done[key]) is None:
                raise ValueError(f"%({key})s refers to itself; write its value out")
            return known
        if (raw := self._raw(section, key)) is None:
            raise ValueError(f"%({key})s names no key; correct it, or write %% for a per cent sign")
        done[key], parts, length = None, [], 0
        for part in re.split(r"(%%|%\(\w+\)s)", raw):
            if re.fullmatch(r"%\(\w+\)s", part):
                if list(done.values()).count(None) > 10:
                    raise ValueError("its references are nested more than 10 deep; write its value out")
                part = self._expanded(section, part[2:-2].lower(), done)
            parts.append("%" if part == "%%" else part)
            if (length := length + len(part)) > LONGEST_VALUE:
                raise ValueError(f"is longer than the limit of {LONGEST_VALUE} characters; shorten it")
        done[key] = "".join(parts)
        return "".join(parts)

    def text(self, key: str, section: str | None = None) -> str | None:
        """A key of the backend's section, unless another is named. None if it is absent."""
        section = section or self.backend
        if self._raw(section, key) is None:
            return None
        try:
            value = self._expanded(section, key, {})
        except ValueError as error:
            self.problems.append(f"{key}: {error}")
            return None
        bare = value.strip()
        if key not in _FREE_TEXT:
            # A mount path may begin with '#', and a string in an expression may hold anything.
            bare = re.sub(r'("(?:[^"\\]|\\.)*")|\s[#;](?![!/]).*', r"\1", bare).strip()
        if bare != value.strip():
            self.notes.append(
                f"{key}: its comment is left out; the legacy provisioner read it as part of the value"
            )
        if re.fullmatch(r""" "[^"]*" | '[^']*' """, bare, re.VERBOSE):
            self.notes.append(
                f"{key}: its quotes are left out; the legacy provisioner read them as part of the value"
            )
            return bare[1:-1].strip()
        return bare

    def expression(self, key: str, section: str | None = None) -> str:
        text = self.text(key, section) or ""
        return text if '"' in text else text.translate(_TYPOGRAPHY)  # as pasted from a paper

    def number(self, key: str, section: str | None = None) -> int | None:
        text = self.text(key, section)
        return self.whole(key, text) if text else None

    def whole(self, name: str, text: str) -> int | None:
        if re.fullmatch(r"\+?\d[\d_]{0,11}", text):
            return int(text.replace("_", ""))
        self.problems.append(f"{name}: {text!r} is not a whole number; write digits only")
        return None

    def switch(self, key: str, section: str | None = None, *, on_unless_no: bool) -> bool:
        """The legacy provisioner tests for one exact word. We do the same, to keep the site's behaviour."""
        text = self.text(key, section)
        if text is None:
            return True
        on = text != "no" if on_unless_no else text == "yes"
        if text not in ("yes", "no"):
            self.notes.append(
                f"{key}: the legacy provisioner reads {text!r} as {'yes' if on else 'no'}, and so does this"
                " import; if that is not what you want, write yes or no in lower case, and import again"
            )
        return on

    def _items(self, key: str) -> list[str]:
        return [item.strip() for item in (self.text(key) or "").split(",") if item.strip()]

    def items(self, key: str) -> list[str]:
        return list(map(_unescaped, self._items(key)))

    def pairs(self, key: str) -> dict[str, str]:
        found: dict[str, str] = {}
        for number, item in enumerate(self._items(key), 1):
            name, colon, value = map(str.strip, item.partition(":"))
            # The message does not quote the item, because it may contain a secret.
            if not (name and colon):
                self.problems.append(
                    f"{key}: item {number} is not name:value; write a comma in a value as &comma;"
                )
                continue
            if "\n" in value and re.search(r"\n[\w./^-]+:", value):
                self.problems.append(f"{key}: item {number} continues on the next line; add a comma")
            if name in found:
                self.notes.append(f"{key}: {name} appears twice; as before, the last one is used")
            found[name] = _unescaped(value)
        return found

    def unused(self) -> Iterator[str]:
        for section, values in self._sections.items():
            for key in values:
                if (section, key) in self._used:
                    continue
                homes = [f"[{name}]" for name, keys in KEYS.items() if key in keys.split()]
                if section not in KEYS:
                    why = f"the sections are {', '.join(f'[{name}]' for name in KEYS)}"
                elif f"[{section}]" in homes:
                    why = "it has no effect in this section"
                elif homes:
                    why = f"it belongs in {' or '.join(homes)}"
                else:
                    nearest = difflib.get_close_matches(key, _KNOWN, n=1)
                    why = f"did you mean {nearest[0]}?" if nearest else "there is no such key"
                yield f"[{section}] {key[:60]}: left out, as the legacy provisioner ignored it; {why}"


def _unescaped(text: str) -> str:
    return re.sub("&(amp;)+", "&", text.replace("&colon;", ":").replace("&comma;", ","))


def _syntax_problem(error: configparser.Error, text: str) -> str:
    if re.search(r"^kind: *ConfigMap", text, re.MULTILINE):
        return (
            "is a ConfigMap; take the file out of it with:"
            " kubectl get configmap NAME -o go-template='{{range .data}}{{.}}{{end}}'"
        )
    if isinstance(error, configparser.DuplicateOptionError):
        return f"line {error.lineno}: {error.option} appears twice in [{error.section}]; keep one"
    if isinstance(error, configparser.DuplicateSectionError):
        return f"line {error.lineno}: [{error.section}] appears twice; join the two"
    if isinstance(error, configparser.MissingSectionHeaderError):
        return f"line {error.lineno} is in no section; put [DEFAULT] above it, or '#' before it"
    line = error.errors[0][0] if isinstance(error, configparser.ParsingError) else "?"
    return f"line {line} is not key=value; indent it if it continues the line above"
