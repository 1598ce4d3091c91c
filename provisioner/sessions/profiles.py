"""The choices that a hub's operator offers, and the form that shows them."""

from collections.abc import Mapping
from html import escape
from typing import Annotated

from pydantic import Field

from provisioner.sessions.errors import SessionError
from provisioner.sessions.request import Request
from provisioner.sessions.session import duration_text

_Command = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_.]*$")]
_Line = Annotated[str, Field(pattern=r"^[^\r\n]*[^\r\n\\]$")]


class Profile(Request):
    title: str = ""
    submit: dict[_Command, _Line] = {}
    """More submit commands, such as `require_gpus`."""

    @property
    def description(self) -> str:
        gpus = [f"{self.gpus} GPU{'s' * (self.gpus > 1)}"] * bool(self.gpus)
        sizes = [f"{self.cpus} CPU{'s' * (self.cpus > 1)}", f"{self.memory / 1024:.3g} GiB", *gpus]
        return f"{', '.join(sizes)}, for {duration_text(self.time)}"


def parse_profiles(profiles: Mapping[str, object]) -> dict[str, Profile]:
    if not profiles:
        raise SessionError("there is no profile; list at least one")
    parsed = {}
    for name, values in profiles.items():
        try:
            parsed[name] = Profile.of(values)
        except SessionError as error:
            raise SessionError(f"the profile {name!r} is wrong: {error}") from None
    return parsed


def choose_profile(profiles: Mapping[str, Profile], options: object) -> Profile:
    """`options` comes from a form or from the hub's API, so it can be any JSON."""
    if not isinstance(options, dict) or set(options) - {"profile"}:
        raise SessionError("The only option is `profile`.")
    name = options.get("profile", next(iter(profiles)))
    if not isinstance(name, str) or name not in profiles:
        raise SessionError(f"That profile is not offered. Choose one of: {', '.join(profiles)}.")
    return profiles[name]


def profile_form(profiles: Mapping[str, Profile], notice: str) -> str:
    choices = "".join(
        f'<label class="form-check d-block mb-3"><input class="form-check-input" type="radio" name="profile"'
        f' value="{escape(name)}"{" checked" * (not index)}><strong>{escape(profile.title or name)}</strong>'
        f"<br>{profile.description}</label>"
        for index, (name, profile) in enumerate(profiles.items())
    )
    alert = f'<p class="alert alert-warning" role="status">{escape(notice)}</p>' * bool(notice)
    return f"{alert}<fieldset><legend>Profile</legend>{choices}</fieldset>"
