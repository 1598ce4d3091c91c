"""Rule 6 for pilots that a job ran out of memory or disk. They pause that job class, and not their group."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from provisioner.config.settings import ScalingSettings
from provisioner.model import Cause, Hold, Pilot
from provisioner.planning.evidence import CLOCK_SLACK, Evidence, Overruns, Strike
from provisioner.planning.results import Waiting, Why

OVERRUNS_TO_PAUSE = 3
JOB_LEASE = 2400  # HTCondor's default: for so long the job of a dead pilot still reads as running


def is_due_to_its_class(pilot: Pilot, evidence: Evidence) -> bool:
    """Whether it ran out under a job of the class that it was started for, as far as can be known."""
    ending, wait = pilot.ending, evidence.waits.get(pilot.job_class)
    if not (ending and ending.overrun and pilot.job_class) or ending.jobs_run == 0:
        return False
    watched = wait and wait.since <= pilot.created + CLOCK_SLACK
    return not (wait and watched) or (wait.has_moved and wait.moved >= pilot.created)


def _streaks(evidence: Evidence) -> dict[Overruns, list[Strike]]:
    """The overruns of each class since its last good pilot, the latest last."""
    streaks = defaultdict(list)
    for strike in sorted(evidence.strikes.values(), key=lambda strike: strike.at):
        scope = Overruns(strike.pilot.group, strike.pilot.job_class)
        if strike.overrun and strike.pilot.created > evidence.successes.get(scope, -1):
            streaks[scope].append(strike)
    return streaks


def good_pilots(now: float, evidence: Evidence) -> Iterator[tuple[Overruns, Pilot]]:
    """Those that have finished a job, or run twice as long as any that overran. A claim proves nothing."""
    for scope, streak in _streaks(evidence).items():
        longest = max(strike.at - (strike.pilot.started or strike.pilot.created) for strike in streak)
        for live in evidence.current(scope.group) if scope.group in evidence.groups else ():
            outlasted = live.slot and live.claimed and now - (live.pilot.started or now) > 2 * longest
            if live.pilot.job_class == scope.job_class and (live.jobs_ended or outlasted):
                yield scope, live.pilot
        for pilot in evidence.just_ended:
            ending = pilot.ending
            worked = ending and ending.jobs_run and ending.cause in (Cause.IDLE, Cause.LIFETIME)
            if worked and Overruns(pilot.group, pilot.job_class) == scope:
                yield scope, pilot


def holds(scaling: ScalingSettings, evidence: Evidence) -> dict[Overruns, Hold]:
    found = {}
    for scope, streak in _streaks(evidence).items():
        if len(streak) >= OVERRUNS_TO_PAUSE:
            last, wait = streak[-1], evidence.waits.get(scope.job_class)
            # A pause that began with the pilot's end would be over before its job is idle again.
            begins = min(max(last.at, wait.since if wait else 0), last.at + JOB_LEASE)
            pause = min(scaling.max_pause, scaling.first_pause * 2 ** (len(streak) - OVERRUNS_TO_PAUSE))
            found[scope] = Hold("pilots_overrun", _words(last), begins + pause)
    return found


def noted(waiting: Iterable[Waiting], evidence: Evidence) -> Iterator[Waiting]:
    """Jobs that get another pilot after an overrun are told of it, before any pause."""
    streaks = _streaks(evidence)
    for each in waiting:
        streak = streaks.get(Overruns(each.group, each.job_class.key)) if streaks and each.group else None
        if streak and not each.why.detail:
            yield each._replace(why=Why(each.why.reason, f"after {_words(streak[-1])}"))
        else:
            yield each


def _words(strike: Strike) -> str:
    return f"pilot {strike.pilot.name}: {strike.detail}"
