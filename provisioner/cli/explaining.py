"""`explain`."""

import asyncio
from collections.abc import Iterator
from datetime import datetime
from typing import Annotated

import typer

from provisioner.cli import common
from provisioner.cli.common import DEFAULT_SETTINGS, Failure, JsonOption, Service, SettingsOption, UrlOption
from provisioner.cli.tables import shares, size_text
from provisioner.cli.terminal import Block, Table, print_blocks
from provisioner.config.loading import load
from provisioner.config.settings import Settings
from provisioner.reasons import DRAIN_REASONS
from provisioner.reporting.explain import NotFound, parse_job
from provisioner.reporting.explanations import FitRow, JobExplanation, PilotExplanation
from provisioner.reporting.report import to_json
from provisioner.service.explaining import look_up_job, look_up_pilot
from provisioner.service.provisioner import Provisioner

Explanation = JobExplanation | PilotExplanation


def explain(
    job: Annotated[
        str | None, typer.Argument(metavar="JOB", help="Such as 1234.0, or ap1.example.org#1234.0.")
    ] = None,
    pilot: Annotated[str | None, typer.Option(metavar="NAME", help="Explain a pilot instead.")] = None,
    config: SettingsOption = DEFAULT_SETTINGS,
    url: UrlOption = None,
    as_json: JsonOption = False,
) -> None:
    """Say why a job has no pilot, or how a pilot ended."""
    if bool(job) == bool(pilot):
        raise Failure("name a job, such as 1234.0, or a pilot with --pilot, but not both", 2)
    try:
        if job:
            parse_job(job)
    except ValueError as error:
        raise Failure(str(error), 2) from None
    query = {"job": job} if job else {"pilot": (pilot or "").strip()}
    kind: type[Explanation] = JobExplanation if job else PilotExplanation
    if url:
        answer, document = common.ask_service(Service(url), "/explain", kind, **query)
    else:
        settings = load(config)
        try:
            answer, document = common.ask_service(Service.of(settings), "/explain", kind, **query)
        except common.NoService:
            answer = asyncio.run(_without_service(settings, query))
            document = to_json(answer) | {"service_running": False}
    if as_json:
        common.print_json(document)
        return
    print_blocks(job_blocks(answer) if isinstance(answer, JobExplanation) else pilot_blocks(answer))
    if "service_running" in document:
        print("\nNo service answers on this machine, so this is what one would do if it were started now.")


async def _without_service(settings: Settings, query: dict[str, str]) -> Explanation:
    provisioner = Provisioner(settings, lambda: None)
    try:
        cycle = await provisioner.cycle(None)
        if "pilot" in query:
            return await look_up_pilot(provisioner, cycle, query["pilot"])
        if not cycle.answered("collector"):
            raise Failure("no collector answered; `provisioner check` gives the remedy")
        return await look_up_job(provisioner, cycle, query["job"])
    except NotFound as error:
        raise Failure(str(error)) from None
    finally:
        await provisioner.close()


def job_blocks(job: JobExplanation) -> Iterator[Block]:
    yield f"Job {job.job} is {job.status}. {job.summary}"
    if job.note:
        yield f"HTCondor says: {job.note}"
    if job.failed_starts:
        cause = f"The last cause: {job.last_failure}" if job.last_failure else "The job's log may say why."
        yield f"It was started {job.failed_starts} time(s) without finishing. {cause}"
    if last := job.last_pilot:
        yield f"Its last pilot, {last.name}, ended as {last.cause}" + (
            f": {last.detail}" if last.detail else ""
        )
    if job.size:
        duration = f", for {job.size.duration_s} s" if job.size.duration_s else ""
        yield f"It needs {size_text(job.size)}{duration}."
    if who := job.submitter:
        yield f"Its submitter is {who.name}, with the priority {who.priority:g} (lower is better)."
        for unit, each in shares(who).items():
            holding = f"holds {each.held} {unit}, wants {each.demand} more"
            yield f"The submitter {holding}, and has a share of {each.share:g}."
    if job.flavors:
        yield ""
        yield Table(("Flavor", "Verdict", "Why"), [(f.flavor_id, f.verdict, _why(f)) for f in job.flavors])
    for row in job.waiting:
        yield ""
        where = f" on {row.group.flavor_id}" if row.group else ""
        yield f"{row.jobs} waiting{where} ({row.reason}): {row.meaning}"
        more = {"Detail": row.detail, "Its owner can": row.owner, "The operator can": row.operator}
        yield from (f"  {label}: {text}" for label, text in more.items() if text)


def _why(fit: FitRow) -> str | None:
    if fit.detail or not fit.shape:
        return fit.detail
    models = f" ({' or '.join(fit.gpu_models)})" if fit.gpu_models else ""
    inside, user = f", inside {fit.job_image}" * bool(fit.job_image), f", as {fit.user}" * bool(fit.user)
    return f"it fits a pilot of {size_text(fit.shape)}{models}{inside}{user}"


def pilot_blocks(pilot: PilotExplanation) -> Iterator[Block]:
    yield f"Pilot {pilot.name} ({pilot.purpose}) is {pilot.state}."
    facts = {
        "Flavor": pilot.flavor_id,
        "Shape": size_text(pilot),
        "Image": pilot.image,
        "Inside": pilot.job_image,
        "User": pilot.user,
        "Settings": "outdated" if pilot.outdated else None,
        "Drain": _drain(pilot),
        "Node": pilot.node,
        "Created": _date(pilot.created),
        "Started": _date(pilot.started),
        "Ended": _date(pilot.ended),
        "Cause": pilot.cause,
        "Detail": pilot.detail,
        "Jobs run": pilot.jobs_run,
        # An older service sends 0 busy seconds for a pilot that left no exit record.
        "Busy": None if None in (pilot.jobs_run, pilot.busy_seconds) else f"{pilot.busy_seconds:.0f} s",
    }
    yield from (f"  {label:9}{value}" for label, value in facts.items() if value is not None)
    for title, lines in (("Events:", pilot.events), ("End of its log:", pilot.log.splitlines())):
        if lines:
            yield from ("", title, *(f"  {line}" for line in lines))


def _drain(pilot: PilotExplanation) -> str | None:
    if pilot.cannot_drain:
        return f"not possible: {pilot.cannot_drain}"
    reason = pilot.drain_reason
    return reason and f"asked: {DRAIN_REASONS.get(reason, reason)}"


def _date(time: float | None) -> str | None:
    return f"{datetime.fromtimestamp(time).astimezone():%F %T %Z}" if time else None
