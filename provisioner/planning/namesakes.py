"""Whether users of a schedd that is not trusted could start jobs in the pilots of users with their names.

A pilot knows only a job's `User`, which is the name and the schedd's UID_DOMAIN. It cannot tell the schedd.
"""

from typing import NamedTuple

from provisioner.config.settings import Settings
from provisioner.model import Snapshot


class Namesakes(NamedTuple):
    cause: str = ""  # empty if there can be none
    are_certain: bool = False

    @property
    def warning(self) -> str:
        return self.cause and f"[users]: no pilot is started as a user, since {self.cause}"


def find(snapshot: Snapshot, settings: Settings) -> Namesakes:
    users = settings.users
    if not (users and any(settings.policy(flavor.id).flavor.as_user for flavor in snapshot.flavors)):
        return Namesakes()
    others = sorted(item for item in snapshot.pool.uid_domains.items() if not users.trusts(item[0]))
    if same := [schedd for schedd, domain in others if users.is_domain(domain)]:
        remedy = "add it to [users] schedds, or give it another UID_DOMAIN"
        return Namesakes(
            f"schedd {same[0]} is not trusted, and has the UID_DOMAIN {users.domain}; {remedy}", True
        )
    if unknown := [schedd for schedd, domain in others if not domain]:
        remedy = "add it to [users] schedds, or let the service read it"
        return Namesakes(f"schedd {unknown[0]} is not trusted, and its UID_DOMAIN is not known; {remedy}")
    return Namesakes()
