"""Compares a job with the resources that the API offers. It creates nothing."""

from collections.abc import Iterator

from provisioner.backend import BackendError
from provisioner_lancium.api import Api
from provisioner_lancium.jobs import Job


def problems_of(job: Job, api: Api) -> Iterator[tuple[str, str]]:
    """Each problem with its remedy."""
    resources = job["resources"]
    try:
        for key, kind, wanted in (("qos", "qos", job["qos"]), ("gpu", "gpus", resources.get("gpu"))):
            offered = [item["id"] for item in api.fetch("GET", f"/resources/{kind}", kind)]
            if wanted and wanted.replace("-", "_") not in {name.replace("-", "_") for name in offered}:
                yield f"{key} {wanted!r} is not offered", f"set `{key}` to one of {', '.join(offered)}"
        machines = api.fetch("GET", "/resources/limits", "limits")
        exceeded = [
            [
                f"{limit['resource']} {asked} is over {limit['value']}"
                for limit in machine
                if limit["type"].startswith("max")
                and isinstance(asked := resources.get(limit["resource"]), int)
                and asked > float(limit["value"])
            ]
            for machine in machines
        ]
    except (AttributeError, KeyError, TypeError, ValueError):
        raise BackendError("/resources does not have the format of API version 1.5") from None
    if exceeded and all(exceeded):
        nearest = min(exceeded, key=len)
        yield f"no machine is large enough: {', '.join(nearest)}", "lower `max` or `shapes`"
