"""What the readers of all formats give."""

from typing import NamedTuple

from provisioner.model import Shape

LARGEST_NUMBER = 1e11  # of seconds, or of any resource


class BadHistory(Exception):
    """The file cannot be used. The text names the fault and its remedy."""


class Unusable(Exception):
    """One job is left out. The text goes on from "the job ..."."""


class Record(NamedTuple):
    submitted: float  # Unix time
    seconds: float
    submitter: str
    need: Shape
    id: tuple[float, ...]  # a schedd starts the jobs of one submitter in this order
