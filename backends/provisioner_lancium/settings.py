"""The settings of a Lancium backend."""

from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator

from provisioner.backend import AnyCase, BackendSettings, FilePath, FlavorSettings, PilotSettings, Text

LONGEST_RUN = 30 * 86400
Qos = Annotated[Literal["high", "medium", "low", "best-effort"], AnyCase]


def _url(text: str) -> str:
    parts = urlsplit(text)
    if parts.scheme not in ("http", "https") or not parts.hostname or "@" in parts.netloc:
        raise ValueError('is not a base URL; write one such as "https://compute.example.org/api/v1"')
    if parts.scheme == "http" and parts.hostname not in ("localhost", "127.0.0.1", "::1"):
        raise ValueError("would send the API key and the pilots' token unencrypted; use https")
    return text.rstrip("/")


class LanciumFlavor(FlavorSettings):
    qos: Qos | None = None
    """Default: the backend's."""


class LanciumSettings(BackendSettings[LanciumFlavor]):
    url: Annotated[Text, AfterValidator(_url)]
    """The API's base URL. Lancium's own service closed in 2023, so there is no default."""
    api_key_file: FilePath
    """Holds the account's API key."""
    token_file: FilePath
    """The pilots' token. It is uploaded to each job as a file."""
    qos: Qos = "high"
    """The quality of service."""
    account: Text | None = None
    """A cost centre for the invoice."""
    withdraw: bool = False
    """The API has no conditional delete, so this may kill a pilot that has just started."""

    planning_keys = BackendSettings.planning_keys | {"api_key_file"}

    def problems(self, flavor: str, pilot: PilotSettings) -> list[str]:
        found = []
        if pilot.profile != "native":
            found.append(f'flavor {flavor}: Lancium cannot mount files; use profile = "native"')
        if pilot.lifetime + pilot.retirement > LONGEST_RUN - 3600:
            found.append(f"flavor {flavor}: a job may last 30 days; shorten `lifetime` or `retirement`")
        if (table := self.flavors.get(flavor)) and any("/" in gpu.resource for gpu in table.gpu):
            found.append(f'flavor {flavor}: name the GPU by its Lancium type, such as gpu = "k80"')
        if table and len(table.gpu) > 1:
            found.append(f"flavor {flavor}: a Lancium GPU type is one model; make a flavor for each")
        return found
