"""Where the ledger is."""

import os
from pathlib import Path
from typing import NamedTuple

from provisioner import files
from provisioner.config.database import MEMORY, is_url
from provisioner.config.settings import ServiceSettings, Settings
from provisioner.ledger.answers import LedgerError

FILE_NAME = "ledger.db"
STATE_DIRECTORIES = Path("/var/lib")  # of systemd's units
COMMAND_WAIT = 15.0  # seconds
KEEP_IT = "to keep it, set [service] database, or start the service with this version's systemd unit"


class Database(NamedTuple):
    where: str = MEMORY  # or a path, or a PostgreSQL URL
    password_file: Path | None = None

    @classmethod
    def of_service(cls, settings: ServiceSettings) -> "Database":
        if settings.database:
            return cls(settings.database, settings.database_password_file)
        directory = os.environ.get("STATE_DIRECTORY", "").partition(":")[0]  # systemd may list several
        return cls(str(Path(directory, FILE_NAME).absolute())) if directory else cls()

    @classmethod
    def of_command(cls, settings: Settings) -> "Database":
        """A shell lacks the service's $STATE_DIRECTORY, so a command also looks in that of its unit."""
        directory = STATE_DIRECTORIES / settings.unit
        if not settings.service.database and not os.environ.get("STATE_DIRECTORY") and directory.is_dir():
            return cls(str(directory / FILE_NAME))
        return cls.of_service(settings.service)

    @property
    def is_in_memory(self) -> bool:
        return self.where == MEMORY

    @property
    def is_postgresql(self) -> bool:
        return is_url(self.where)

    def password(self) -> str | None:
        """It is read for each connection, so it can be replaced while the service runs."""
        if not self.password_file:
            return None
        name = f"database_password_file {self.password_file}"
        try:
            password = files.read_text(self.password_file).strip()
        except files.Unreadable as error:
            cause, _, remedy = str(error).partition("; ")
            raise LedgerError(f"{name} {cause}", remedy) from None
        if not password or "\n" in password or "\0" in password:
            raise LedgerError(f"{name} does not hold one line of text", "write only the password in it")
        return password
