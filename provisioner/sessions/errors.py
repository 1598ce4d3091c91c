"""What can go wrong with a session. Each text is for the session's user."""


class SessionError(Exception):
    pass


class NoAnswer(SessionError):
    """The schedd or the job cannot be reached now. Another try may work."""


class Ended(SessionError):
    """The session is over. `normally` means that it was stopped, or reached one of its limits."""

    def __init__(self, text: str, *, normally: bool = False) -> None:
        super().__init__(text)
        self.normally = normally
