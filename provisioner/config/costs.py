"""Prices and budgets."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from provisioner.config.values import AnyCase, Table
from provisioner.model import Shape
from provisioner.usage import Amounts, PeriodName

Amount = Annotated[float, Field(ge=0, le=1e15, strict=True)]


class Price(Table):
    """In any one currency. A pilot costs the sum, from when it gets a node until it ends."""

    cpu_hour: Amount = 0
    gib_hour: Amount = 0
    """For each GiB of memory."""
    gpu_hour: Amount = 0
    pilot_hour: Amount = 0
    """For each pilot, whatever its size."""

    def overridden_by(self, other: "Price") -> "Price":
        return self.model_copy(update=other.model_dump(exclude_unset=True))

    def of_resources(self, cpus: float, memory_mib: float, gpus: float) -> float:
        """For one hour, without `pilot_hour`."""
        return self.cpu_hour * cpus + self.gib_hour * memory_mib / 1024 + self.gpu_hour * gpus

    def per_hour(self, shape: Shape) -> Amounts:
        """What a pilot of this shape spends in one hour."""
        cost = self.pilot_hour + self.of_resources(shape.cpus, shape.memory_mib, shape.gpus)
        return Amounts(shape.cpus, shape.gpus, cost)


class Budget(Table):
    """What a backend's pilots may spend in each period, busy or idle."""

    cpu_hours: Amount | None = None
    gpu_hours: Amount | None = None
    cost: Amount | None = None
    per: Annotated[PeriodName, AnyCase] = "month"
    """A calendar period in UTC. A week starts on Monday."""

    @property
    def limits(self) -> dict[str, float]:
        """Those that are set, by the field of `Amounts`."""
        return {name: limit for name in Amounts._fields if (limit := getattr(self, name)) is not None}

    @model_validator(mode="after")
    def _has_a_limit(self) -> Self:
        if not self.limits:
            raise ValueError("this budget limits nothing; add `cpu_hours`, `gpu_hours` or `cost`")
        return self
