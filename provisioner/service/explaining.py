"""Reads what `explain` needs beyond the last cycle: a job from its schedd, a pilot's log from its backend."""

from functools import partial

from provisioner.engine import Cycle
from provisioner.errors import error_text
from provisioner.reporting.explain import NotFound, explain_job, explain_pilot, find_pilot, parse_job
from provisioner.reporting.explanations import JobExplanation, PilotExplanation
from provisioner.service.provisioner import Provisioner


async def look_up_job(provisioner: Provisioner, cycle: Cycle, text: str) -> JobExplanation:
    job_id = parse_job(text)
    answers = await provisioner.pool.find_job(*job_id)
    return explain_job(cycle, job_id, answers, provisioner.pool.excluded)


async def look_up_pilot(provisioner: Provisioner, cycle: Cycle, name: str) -> PilotExplanation:
    pilot = find_pilot(cycle, name)
    if not pilot or pilot.group.backend not in provisioner.backends.connections:
        raise NotFound(f"no backend has a pilot {name!r}; only the latest ended pilots are kept")
    opened = provisioner.backends.connections[pilot.group.backend].opened
    try:
        more = await opened.call(partial(opened.backend.report, pilot))
    except Exception as error:
        return explain_pilot(cycle, pilot, [f"cannot be read: {error_text(error)}"], "")
    return explain_pilot(cycle, pilot, more.events, more.log)
