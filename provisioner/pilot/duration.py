"""How long a job says that it will hold a slot, as an expression in the slot's ad."""

from collections.abc import Iterable

from provisioner.expressions import about_target, one_line

_HOUR = 3600
_DAY = 24 * _HOUR

# Job attributes that hold a run time, and their unit in seconds.
_RUN_TIMES = {
    "AllowedExecuteDuration": 1,
    "AllowedJobDuration": 1,
    "BatchRuntime": 1,
    "MaxRuntime": 1,  # CERN
    "RequestRuntime": 1,  # DESY
    "RequestWalltime": 1,  # KIT
    "JOB_EXPECTED_MAX_LIFETIME": 1,  # Fermilab
    "MaxWallTimeMins": 60,  # CMS
}
# Job attributes that name a category, and the longest run of each in seconds.
_CATEGORIES: dict[str, dict[str, int | str]] = {
    "JobDurationCategory": {  # OSPool
        "Medium": 20 * _HOUR,
        "Long": 40 * _HOUR,
        # It has no published limit, but IceCube's jobs give their own.
        "XLong": f"ifThenElse((TARGET.OriginalTime > 0) =?= true, TARGET.OriginalTime, {72 * _HOUR})",
    },
    "JobFlavour": {  # CERN
        "espresso": 20 * 60,
        "microcentury": _HOUR,
        "longlunch": 2 * _HOUR,
        "workday": 8 * _HOUR,
        "tomorrow": _DAY,
        "testmatch": 3 * _DAY,
        "nextweek": 7 * _DAY,
    },
    "GPUJobLength": {"short": 12 * _HOUR, "medium": _DAY, "long": 7 * _DAY},  # CHTC
}


def job_duration(custom: str | None) -> str:
    """Seconds, and never undefined or an error. `custom` is the operator's expression for the run time."""
    run = f"({_positive(f'({about_target(one_line(custom))})')} ?: 0)" if custom else _run_time()
    return f"{run} + {_deferral()}"


def _run_time() -> str:
    """Each number is an upper limit, so the smallest applies.

    Categories are less exact, and access points fill in defaults for them. So they are used only if the job
    gives no number, and then the longest applies.
    """
    numbers = (f"TARGET.{name}" + f" * {unit}" * (unit > 1) for name, unit in _RUN_TIMES.items())
    categories = (
        f'ifThenElse((TARGET.{name} == "{category}") =?= true, {seconds}, 0)'
        for name, table in _CATEGORIES.items()
        for category, seconds in table.items()
    )
    return f"({_call('min', map(_positive, numbers))} ?: {_call('max', categories)})"


def _deferral() -> str:
    """A deferred job waits on its slot from the match until DeferralTime. Its Requirements allow no match
    earlier than DeferralPrepTime and ScheddInterval before then, which limits the wait on a future pilot."""
    left = "TARGET.DeferralTime - time()"
    longest = _positive("TARGET.DeferralPrepTime + (TARGET.ScheddInterval ?: 0)")
    return f"ifThenElse(({left} > 0) =?= true, {_call('min', [left, longest])}, 0)"


def _positive(value: str) -> str:
    """`value` if it is a positive number, or else undefined, which min() ignores."""
    return f"ifThenElse(({value} > 0) =?= true, {value} + 0, undefined)"  # the sum makes true a number


def _call(function: str, values: Iterable[str]) -> str:
    return f"{function}({{{', '.join(values)}}})"
