"""Reads what the last cycle does not have: jobs from their schedds, and a pilot's log from its backend."""

import asyncio
import time
from functools import partial

from provisioner.engine import Cycle
from provisioner.errors import error_text
from provisioner.pool.job_listing import Selection, list_jobs
from provisioner.pool.reader import Answer
from provisioner.pool.schedd import Job, NotMaterialized
from provisioner.reporting.explain import NotFound, explain_job, explain_pilot, find_pilot, parse_job
from provisioner.reporting.explanations import JobExplanation, JobList, PilotExplanation
from provisioner.reporting.job_list import job_list, parse_selection
from provisioner.reporting.public import for_viewer, only_reasons
from provisioner.reporting.viewer import OPERATOR, Viewer
from provisioner.service.provisioner import Provisioner
from provisioner.service.replies import Refusal

# The same list is not asked of the schedds again for ten times as long as it took, within these seconds.
KEEP_LISTS = (10, 60)

_Question = tuple[str | None, Selection]


async def look_up_job(
    provisioner: Provisioner, cycle: Cycle, text: str, viewer: Viewer = OPERATOR
) -> JobExplanation:
    """To a viewer, another's job looks like one that does not exist."""
    if text.count("#") < 2:
        _require_user(viewer)
    job_id = parse_job(text)
    answers = await provisioner.pool.find_job(*job_id)
    # A session asks by its GlobalJobId from the access point, where nobody has logged in to the proxy.
    if not (viewer.sees_all or viewer.name) and any(_is_session(each, text) for each in answers.values()):
        return only_reasons(explain_job(cycle, job_id, answers))
    for name, each in answers.items():
        if isinstance(each, Job | NotMaterialized) and not viewer.may_see(each.user):
            answers[name] = None
    try:
        return for_viewer(explain_job(cycle, job_id, answers, provisioner.pool.excluded), viewer)
    except NotFound as error:
        raise error if viewer.sees_all else NotFound(f"of your own jobs, {error}") from None


async def look_up_pilot(
    provisioner: Provisioner, cycle: Cycle, name: str, viewer: Viewer = OPERATOR
) -> PilotExplanation:
    pilot = find_pilot(cycle, name)
    if not viewer.may_see(pilot.made_for.user if pilot else None):
        raise Refusal(
            403, "a pilot's log and events are only for operators, and for the user that it runs as"
        )
    if not pilot or pilot.group.backend not in provisioner.backends.connections:
        raise NotFound(f"no backend has a pilot {name!r}; only the latest ended pilots are kept")
    opened = provisioner.backends.connections[pilot.group.backend].opened
    try:
        more = await opened.call(partial(opened.backend.report, pilot))
    except Exception as error:
        return explain_pilot(cycle, pilot, [f"cannot be read: {error_text(error)}"], "")
    return explain_pilot(cycle, pilot, more.events, more.log)


class JobLists:
    def __init__(self) -> None:
        self._recent: dict[_Question, asyncio.Task[dict[str, Answer]]] = {}

    async def look_up(self, provisioner: Provisioner, cycle: Cycle, text: str, viewer: Viewer) -> JobList:
        """`text` is a job, a cluster or a user."""
        _require_user(viewer)
        schedd, selection = parse_selection(text)
        if not viewer.sees_all:
            own_names = (None, (viewer.user or "").partition("@")[0])
            if not (selection.user in own_names or viewer.is_user(selection.user)):
                raise Refusal(403, f"you may see only your own jobs, which are those of {viewer.user}")
            selection = selection._replace(user=viewer.user)
        if (question := (schedd, selection)) not in self._recent:
            self._recent[question] = asyncio.create_task(self._ask(provisioner, question))
        answers = await asyncio.shield(self._recent[question])
        return await provisioner.runtime.run(partial(job_list, cycle, answers, schedd, viewer))

    async def _ask(self, provisioner: Provisioner, question: _Question) -> dict[str, Answer]:
        began, (shortest, longest) = time.monotonic(), KEEP_LISTS
        try:
            return await provisioner.pool.look_up(question[0], list_jobs, question[1])
        finally:
            keep = min(max(shortest, 10 * (time.monotonic() - began)), longest)
            asyncio.get_running_loop().call_later(keep, self._recent.pop, question)


def _is_session(job: Answer, global_id: str) -> bool:
    return (
        isinstance(job, Job)
        and job.global_id == global_id
        and bool(job.job_class and job.job_class.interactive)
    )


def _require_user(viewer: Viewer) -> None:
    if viewer.sees_all or viewer.user:
        return
    if not viewer.name:
        raise Refusal(
            403, "only their owners and the operators may see jobs; log in at the service's web page"
        )
    raise Refusal(
        403, f"the domain of {viewer.name} is not known; the operator can let the proxy send NAME@DOMAIN"
    )
