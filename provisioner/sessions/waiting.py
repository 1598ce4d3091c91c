"""Why a session's job waits, from the /explain route of the service."""

import json
from contextlib import closing
from typing import NamedTuple
from urllib.parse import urlencode

from provisioner.deadline import Deadline
from provisioner.http_client import HttpClient, HttpError
from provisioner.reasons import Kind, Reason

URL_SETTING = "PILOT_PROVISIONER_URL"
"""In the access point's HTCondor configuration."""
# These last until the user asks for something else, or the operator changes the settings.
_FINAL = (
    *(Reason.NO_MATCH, Reason.TOO_LARGE, Reason.TOO_LONG, Reason.OTHER_KIND, Reason.FILTERED),
    *(Reason.IMAGE_NOT_ALLOWED, Reason.IMAGE_FAILING, Reason.USER_NOT_ALLOWED),
)


class Wait(NamedTuple):
    reason: str
    text: str
    is_short: bool  # a pilot is there or on its way

    @property
    def is_final(self) -> bool:
        return self.reason in _FINAL


def ask(url: str, job: str) -> Wait | None:
    """None if the service gives no reason now. A session needs no service, so that is never an error."""
    try:
        with closing(HttpClient(url)) as client, Deadline(5):
            reply = client.request("GET", "/explain?" + urlencode({"job": job}), {})
        # The rows are about all the jobs that are like this one. The last of them wait longest.
        rows = json.loads(reply.body)["waiting"]
        row = next((each for each in rows if each["kind"] != Kind.COMING), rows[0])
        parts = (row["meaning"], row["detail"] and f"Detail: {row['detail'].rstrip('.')}.", row["owner"])
        return Wait(row["reason"], " ".join(filter(None, parts)), row["kind"] == Kind.COMING)
    except (HttpError, ValueError, LookupError, TypeError, AttributeError):
        return None
