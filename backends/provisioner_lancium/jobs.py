"""How a pilot is written as a Lancium job, and read back."""

import math
import re
import time
from dataclasses import replace
from datetime import datetime
from typing import Any
from urllib.parse import quote, unquote

from provisioner.backend import (
    Cause,
    Ending,
    Flavor,
    Launch,
    Pilot,
    Rejected,
    Shape,
    read_exit_record,
    read_identity,
    write_identity,
)
from provisioner_lancium.settings import LONGEST_RUN, LanciumFlavor, LanciumSettings

Job = dict[str, Any]

NAME_PREFIX = "pilot-provisioner"
TOKEN_FILE, DRAIN_FILE = "pool.token", "pilot.drain"
SHORTEST_RUN = 600
BLOCK_CPUS, BLOCK_GB = 2, 4


def blocks(shape: Shape) -> int:
    return max(1, math.ceil(shape.cpus / BLOCK_CPUS), math.ceil(shape.memory_mib / 1024 / BLOCK_GB))


def in_blocks(flavor: Flavor) -> Flavor:
    """Lancium grants and bills whole blocks, so pilots offer whole blocks and jobs are packed into them."""

    def whole(count: int, disk_mib: int, gpus: int) -> Shape:
        return Shape(count * BLOCK_CPUS, count * BLOCK_GB * 1024, math.ceil(disk_mib / 1024) * 1024, gpus)

    if flavor.shapes:
        shapes = [whole(blocks(shape), shape.disk_mib, shape.gpus) for shape in flavor.shapes]
    else:
        top = flavor.max
        most = max(1, min(top.cpus // BLOCK_CPUS, top.memory_mib // 1024 // BLOCK_GB))
        shapes = [
            whole(count, math.ceil(top.disk_mib * count / most), gpus)
            for gpus in _powers_of_two(top.gpus)
            for count in _powers_of_two(most)
        ]
    return replace(flavor, shapes=tuple(dict.fromkeys(shapes)), max=Shape(*map(max, Shape(), *shapes)))


def _powers_of_two(most: int) -> list[int]:
    return sorted({most, *(2**power for power in range(most.bit_length()))})


def job_name(service: str, pilot: Pilot) -> str:
    """A job has no labels, and the list of jobs shows only names."""
    created = str(int(pilot.created or time.time()))
    fields = {"service": service, "name": pilot.name, "created": created, **write_identity(pilot)}
    fields["drainable"] = "true" if pilot.drainable else ""
    return " ".join(
        [NAME_PREFIX, *(f"{key}:{quote(value, safe='')}" for key, value in fields.items() if value)]
    )


def pilot_named(name: object, service: str) -> Pilot | None:
    """The pilot in a job's name, if the job is this service's."""
    prefix, *words = str(name).split(" ")
    fields = {key: unquote(value) for key, _, value in (word.partition(":") for word in words)}
    if (prefix, fields.get("service")) != (NAME_PREFIX, service):
        return None
    created = re.fullmatch(r"[0-9]{1,12}", fields.get("created", ""))
    pilot = read_identity(fields.get("name", ""), fields)
    return replace(pilot, created=int(created[0]) if created else 0, drainable="drainable" in fields)


def job_for(launch: Launch, settings: LanciumSettings, service: str) -> Job:
    pilot, program, shape = launch.pilot, launch.program, launch.pilot.group.shape
    flavor = settings.flavors.get(pilot.group.flavor) or LanciumFlavor()
    if program.files or not program.token_path_env:
        raise Rejected('Lancium cannot mount the files that this image needs; use profile = "native"')
    if not program.command or any(re.search(r"[\s'\"\\]", word) for word in program.command):
        raise Rejected("Lancium documents no quoting, so the image's command must be plain words")
    resources: Job = {
        "core_count": blocks(shape) * BLOCK_CPUS,
        "memory": blocks(shape) * BLOCK_GB,
        "scratch": max(1, math.ceil(shape.disk_mib / 1024)),
    }
    if shape.gpus:
        resources |= {"gpu": flavor.gpu[0].resource, "gpu_count": shape.gpus}
    environment = {**program.env, program.token_path_env: TOKEN_FILE}
    if program.drain_path_env:
        environment[program.drain_path_env] = DRAIN_FILE
    return {
        "name": job_name(service, replace(pilot, drainable=bool(program.drain_path_env))),
        "account": settings.account,
        "qos": flavor.qos or settings.qos,
        "image": program.image,
        "command_line": " ".join(program.command),
        "max_run_time": min(max(SHORTEST_RUN, program.deadline), LONGEST_RUN),
        "resources": resources,
        "environment": [{"variable": key, "value": value} for key, value in environment.items()],
    }


def timestamp(job: Job, field: str) -> float | None:
    try:
        return datetime.fromisoformat(job[field]).timestamp()
    except (KeyError, TypeError, ValueError):
        return None


def ending_of(job: Job, output: str) -> Ending:
    at = timestamp(job, "completed_at") or time.time()
    if record := read_exit_record(output, at):
        return record
    limit = job.get("max_run_time")
    if isinstance(limit, int | float) and 0 < limit <= at - (timestamp(job, "submitted_at") or at):
        return Ending(Cause.DEADLINE, at, "it reached its run-time limit")
    detail = job.get("error_string") or f"exit code {job.get('exit_code')}, and no exit record"
    return Ending(Cause.FAILED, at, str(detail)[:500])
