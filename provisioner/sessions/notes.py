"""What a user is told about where a session runs."""

from collections.abc import Iterator

from provisioner.sessions.login import Place
from provisioner.sessions.session import Session


def notes(session: Session, place: Place) -> Iterator[str]:
    if place.in_home:
        yield "You work in your home directory, so your files stay."
    else:
        yield (
            f"This machine does not have your home directory. Your files are copied to ~/{session.folder}"
            " when the session ends. They are lost if the machine fails, or if the session uses too much"
            " memory or disk."
        )
    if not place.is_private:
        yield "Other users' jobs on this machine run under the same account, and can reach this session."
