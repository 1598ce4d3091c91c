"""The setting `database`. Its text may hold a password by mistake, so no error repeats it."""

import re
from pathlib import Path
from typing import Annotated
from urllib.parse import unquote

from pydantic import AfterValidator, ValidationInfo

from provisioner.config.values import Text, local_path

MEMORY = "memory"


def is_url(database: str) -> bool:
    return database.startswith(("postgresql://", "postgres://"))


def _database(text: str, info: ValidationInfo) -> str:
    if re.search(r"://.*:.*@", text, re.DOTALL) or re.search(r"password\s*=", unquote(text), re.IGNORECASE):
        raise ValueError("must not hold a password; put that in a file, and set `database_password_file`")
    if text.strip(":") == MEMORY:
        return MEMORY
    if is_url(text) and text.isprintable():
        return text
    if re.match(r"[\w+]+:/|\w+=", text):
        raise ValueError('must be a path such as "ledger.db", or a URL such as "postgresql://user@host/name"')
    return str(local_path(Path(text), info).absolute())


DatabaseName = Annotated[Text, AfterValidator(_database)]
"""An absolute path, a PostgreSQL URL, or `MEMORY`."""
