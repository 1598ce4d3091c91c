"""The kinds of value that settings have: durations, sizes, paths, expressions, names."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SerializationInfo,
    SerializerFunctionWrapHandler,
    ValidationInfo,
    WithJsonSchema,
    WrapSerializer,
)

from provisioner.expressions import about_self
from provisioner.pool.syntax import syntax_error

_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_DURATION_PART = r"(\d{1,9}(?:\.\d+)?)\s*(ms|[smhd])\s*"
_SIZE = re.compile(r"(\d{1,15}(?:\.\d+)?)\s*([kmgtp])(i?)(b?)", re.IGNORECASE)
_LONGEST = 3650 * 86400

LOCAL_PATH = object()
"""`model_dump(context=LOCAL_PATH)` gives this marker in place of every `FilePath`."""


class Table(BaseModel):
    """A table of the settings file. Unknown keys are errors."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False)


def parse_duration(value: object) -> float:
    """Seconds, from text such as "1h30m". A bare number is refused, as its unit would be a guess."""
    text = str(value).strip().lower()
    if text == "0":
        return 0
    if not isinstance(value, str) or not re.fullmatch(f"(?:{_DURATION_PART})+", text):
        raise ValueError(f'{value!r} is not a duration; write it with a unit, such as "90s", "1h30m" or "2d"')
    seconds = sum(float(number) * _SECONDS[unit] for number, unit in re.findall(_DURATION_PART, text))
    if seconds > _LONGEST:
        raise ValueError(f"{value!r} is longer than ten years; write a shorter duration")
    return seconds


def parse_size(value: object) -> int:
    """MiB, from text such as "4Gi" (binary) or "4GB" (decimal)."""
    text = str(value).strip()
    if text == "0":
        return 0
    match = _SIZE.fullmatch(text)
    # To Kubernetes a lone "m" is a thousandth of a byte.
    if not match or match.group(2, 3, 4) == ("m", "", ""):
        raise ValueError(f'{value!r} is not a size; write it with a unit, such as "512Mi", "4Gi" or "4GB"')
    number, prefix, binary, _ = match.groups()
    size = float(number) * (1024 if binary else 1000) ** ("kmgtp".index(prefix.lower()) + 1)
    if 0 < size < 2**20:
        raise ValueError(f'{value!r} is less than the smallest size, "1Mi"')
    return int(size // 2**20)


def local_path(path: Path, info: ValidationInfo) -> Path:
    base: Path = (info.context or {}).get("base", Path())
    if "\0" in str(path):
        raise ValueError("a path cannot contain a NUL character; remove it")
    try:
        path = Path(str(path).strip()).expanduser()
    except RuntimeError:
        raise ValueError(
            f"{str(path)!r} names an unknown user's home directory; write the full path"
        ) from None
    loaded = os.environ.get("CREDENTIALS_DIRECTORY")  # by systemd's LoadCredential
    with suppress(OSError):  # systemd closes that directory to the first command of a reload
        if loaded and len(path.parts) == 1 and (loaded / path).is_file():
            return loaded / path
    return base / path


def _dump_path(path: Any, dump: SerializerFunctionWrapHandler, info: SerializationInfo) -> Any:
    dumped = dump(path)  # in a union, this rejects a value of another type
    return LOCAL_PATH if info.context is LOCAL_PATH else dumped


def _expression(text: str) -> str:
    if problem := syntax_error(text):
        raise ValueError(problem)
    return text.strip()


def _pattern(text: str) -> str:
    try:
        re.compile(text)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"{text!r} is not a regular expression: {error}") from None
    return text


def _name(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?", text):
        raise ValueError(
            f"{text!r} cannot be a name; use up to 63 letters, digits, '-', '_' and '.',"
            " with a letter or digit at each end"
        )
    return text


def _word(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _text(value: Any) -> Any:
    return value.strip() if isinstance(value, str) else value


_AS_TEXT = WithJsonSchema({"type": "string"})

Duration = Annotated[float, BeforeValidator(parse_duration), _AS_TEXT]
"""Seconds."""
Size = Annotated[int, BeforeValidator(parse_size), _AS_TEXT]
"""MiB."""
Count = Annotated[int, Field(ge=0, strict=True)]
Text = Annotated[str, Field(min_length=1), BeforeValidator(_text)]
"""Not empty, and without stray spaces."""
Name = Annotated[Text, AfterValidator(_name)]
"""Safe in a label, a file name or a command line."""
FilePath = Annotated[Path, AfterValidator(local_path), WrapSerializer(_dump_path)]
"""A file on the service's host: relative to the settings file, or the name of a systemd credential.

It is not part of a flavor's revision."""
Expression = Annotated[str, AfterValidator(_expression)]
JobFilter = Annotated[Expression, AfterValidator(about_self)]
Pattern = Annotated[Text, AfterValidator(_pattern)]
AnyCase = BeforeValidator(_word)
"""For a choice of lower-case words: `Annotated[Literal["a", "b"], AnyCase]`."""
