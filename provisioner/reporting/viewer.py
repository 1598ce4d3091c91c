"""Who is looking at a report."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Viewer:
    """The default is an unknown person, who sees only the totals. The fields are the keys of `/viewer`."""

    name: str | None = None  # as the proxy gave it
    user: str | None = None  # the `User` of their jobs, if that is known
    sees_all: bool = False  # an operator; or anybody, if there is no `user_header`

    def is_user(self, user: str | None) -> bool:
        """Whether a job's `User` is this person. Only the domain may differ in case."""
        return bool(self.user and user and canonical(user) == canonical(self.user))

    def may_see(self, user: str | None) -> bool:
        return self.sees_all or self.is_user(user)


OPERATOR = Viewer(sees_all=True)


def canonical(user: str) -> str:
    name, at, domain = user.rpartition("@")
    return f"{name}@{domain.lower()}" if at else user
