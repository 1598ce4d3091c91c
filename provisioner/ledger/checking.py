"""What `check` says of the ledger. It makes no ledger, and changes none."""

import os
from collections.abc import Iterator
from pathlib import Path

from provisioner.backend import Finding
from provisioner.config.settings import Settings
from provisioner.deadline import Deadline
from provisioner.ledger.answers import LedgerError, NoLedger
from provisioner.ledger.database import COMMAND_WAIT, KEEP_IT, Database


def check_ledger(settings: Settings) -> Iterator[Finding]:
    database = Database.of_command(settings)
    if not database.is_in_memory:
        try:
            _try(database)
            yield Finding(f"ledger {database.where}")
        except LedgerError as error:
            yield Finding("ledger", error.cause, error.remedy)
    elif any(backend.budget for backend in settings.backends.values()):
        problem = "it is only in memory, so a restart forgets what the budgets have spent"
        yield Finding("ledger", problem, KEEP_IT, warning=True)
    elif not settings.service.database:
        yield Finding("ledger", "it is only in memory, so a restart loses it", KEEP_IT, warning=True)
    is_alone = os.environ.get("PROVISIONER_REPLICAS") == "1"  # the Helm chart elects a leader even then
    if settings.service.leader_election and not (database.is_postgresql or database.is_in_memory or is_alone):
        yield Finding(
            "ledger: replicas",
            "each replica has a ledger of its own, so reports and budgets miss what the others recorded",
            'set [service] database = "postgresql://...", or run one replica with a lasting volume',
            warning=True,
        )


def _try(database: Database) -> None:
    from provisioner.ledger.store import Ledger

    ledger = Ledger(database)
    with Deadline(COMMAND_WAIT):
        if database.is_postgresql:
            ledger.rehearse()
            return
        # A command may run as root, and must not make a file that the service then cannot write.
        path = Path(database.where)
        try:
            ledger.written()
            needed = [path, path.parent]
        except NoLedger:
            needed = [path.parent]
    for each in needed:
        if not os.access(each, os.W_OK):
            raise LedgerError(
                f"{each} does not exist, or cannot be written", "make it, and give it to the service's user"
            )
