"""The keys that every backend and flavor has. Each backend adds its own."""

from datetime import datetime, time
from typing import Annotated, Any, ClassVar, Generic, Literal, Self, TypeVar, get_args
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from provisioner.config.costs import Budget, Price
from provisioner.config.pilot import PilotSettings
from provisioner.config.values import AnyCase, Count, Duration, JobFilter, Name, Size, Table, Text
from provisioner.model import GpuModel, Shape

Day = Literal["mon", "tue", "wed", "thu", "fri", "sat", "sun"]
DAYS = get_args(Day)
DEFAULT_FLAVOR = "default"


class UserQuota(Table):
    pilots: Count | None = None
    cpus: Count | None = None
    memory: Size | None = None
    gpus: Count | None = None

    @property
    def totals(self) -> tuple[int | None, ...]:
        """By `Resource`."""
        return self.pilots, self.cpus, self.memory, self.gpus


class Quota(UserQuota):
    pilots_per_group: Count | None = None


class ShapeSettings(Table):
    cpus: Annotated[Count, Field(ge=1)] = 1
    memory: Annotated[Size, Field(ge=1)] = 2048
    disk: Annotated[Size, Field(ge=1)] = 4096
    gpus: Count | None = None
    """Default: 1 in a flavor that has a `gpu`."""

    def shape(self, *, gpu: bool) -> Shape:
        return Shape(self.cpus, self.memory, self.disk, self.gpus or int(gpu))


class LargestShape(ShapeSettings):
    cpus: Annotated[Count, Field(ge=1)] = 16
    memory: Annotated[Size, Field(ge=1)] = 64 * 1024
    disk: Annotated[Size, Field(ge=1)] = 100 * 1024


class Gpu(Table):
    resource: Text = "nvidia.com/gpu"
    """What the backend calls this kind of GPU."""
    name: Text | None = None
    """The device name that jobs see."""
    capability: Annotated[float, Field(gt=0)] | None = None
    memory: Size | None = None
    runtime: Annotated[float, Field(ge=1, lt=1000)] | None = None
    """The newest CUDA version that the driver supports, such as 12.4."""

    def gpu_model(self) -> GpuModel:
        runtime = None
        if self.runtime:
            major, minor = str(self.runtime).split(".")
            runtime = int(major) * 1000 + int(minor) * 10
        return GpuModel(self.name or "", self.name, self.capability, self.memory, runtime)


def _gpu_list(value: Any) -> Any:
    items = value if isinstance(value, list) else [value]
    return [{"resource": item} if isinstance(item, str) else item for item in items]


def _zone(name: str) -> str:
    try:
        ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise ValueError(f'{name!r} is not a time zone; write one such as "America/New_York"') from None
    return name


def _clock(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    try:
        return datetime.strptime(value.strip().replace("24:00", "00:00"), "%H:%M").time()
    except ValueError:
        raise ValueError(f'{value!r} is not a time of day; write one such as "08:30" or "17:00"') from None


class Spares(Table):
    count: Count
    """How many idle pilots to keep."""
    shape: ShapeSettings | None = None
    """Default: the flavor's first fixed shape, or else the smallest shape."""
    image: Text | None = None
    """One of `job_images`, which these pilots run inside."""
    days: list[Annotated[Day, AnyCase]] = list(DAYS)
    start: Annotated[time, BeforeValidator(_clock)] = time(0)
    end: Annotated[time, BeforeValidator(_clock)] = time(0)
    """If it is not after `start`, it is on the next day."""
    timezone: Annotated[Text, AfterValidator(_zone)] = "UTC"


class Policy(Table):
    """Keys that both a backend and a flavor have."""

    preference: Annotated[int, Field(strict=True)] = 0
    """Lower is tried first."""
    paused: bool = False
    """Start no new pilots. Running pilots go on until they end."""
    drain: bool = False
    """Start no new pilots, and ask the running ones to take no new job."""
    quota: Quota = Quota()
    price: Price = Price()
    """A flavor's keys override its backend's."""
    job_filter: JobFilter | None = None
    """Serve only the jobs for which this is true."""
    min_job_wait: Duration = 0
    """Serve only the jobs that have been idle this long."""
    pilot: PilotSettings = PilotSettings()
    """Overrides of [pilot]."""

    # These keys are left out of the revision. A change to any other key, except a FilePath, withdraws the
    # queued pilots and clears the record of failures.
    planning_keys: ClassVar[frozenset[str]] = frozenset(
        {"preference", "paused", "quota", "min_job_wait", "max", "shapes", "spares", "flavors"}
        | {"drain", "per_user", "withdraw", "start_timeout", "timeout", "price", "budget"}
    )


class FlavorSettings(Policy):
    max: LargestShape = LargestShape()
    """The largest shape."""
    shapes: list[ShapeSettings] = []
    """Start only these shapes, and pack jobs into them."""
    gpu: Annotated[list[Gpu], BeforeValidator(_gpu_list, json_schema_input_type=Gpu | str | list[Gpu])] = []
    """A GPU model, a list of them, or only a resource name."""
    spares: Annotated[
        list[Spares],
        BeforeValidator(
            lambda value: [value] if isinstance(value, dict) else value,
            json_schema_input_type=Spares | list[Spares],
        ),
    ] = []
    """Idle pilots to keep, and when."""
    as_user: bool = False
    """Whether each pilot runs with one user's uid and groups, and starts only that user's jobs."""
    per_user: UserQuota = UserQuota()
    """What each user may have of an `as_user` flavor."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not self.gpu and any(shape.gpus for shape in (self.max, *self.shapes)):
            raise ValueError('this flavor has `gpus` but no `gpu`; add one, such as gpu = "nvidia.com/gpu"')
        if self.per_user != UserQuota() and not self.as_user:
            raise ValueError(
                "`per_user` limits only pilots that run as one user; add as_user = true, or remove it"
            )
        if len({gpu.resource for gpu in self.gpu}) > 1:
            raise ValueError("the GPU models of a flavor must share one `resource`; make a flavor for each")
        if len(self.gpu) > 1 and len({gpu.name for gpu in self.gpu} - {None}) < len(self.gpu):
            raise ValueError("give each GPU model in the list a `name` of its own")
        return self


F = TypeVar("F", bound=FlavorSettings, covariant=True)


class BackendSettings(Policy, Generic[F]):
    """Subclass as `BackendSettings[YourFlavorSettings]`."""

    type: Text
    withdraw: bool = True
    """Remove queued pilots that nothing needs. A backend that cannot do so safely defaults to false."""
    start_timeout: Annotated[Duration, Field(ge=1)] = 15 * 60
    """A pilot that got a node this long ago and has not started is removed."""
    timeout: Annotated[Duration, Field(gt=0)] = 30
    """The deadline of one call to the backend."""
    budget: Budget | None = None
    flavors: dict[Name, F] = {}

    @model_validator(mode="after")
    def _has_a_price(self) -> Self:
        prices = (self.price, *(flavor.price for flavor in self.flavors.values()))
        if self.budget and self.budget.cost is not None and not any(any(dict(p).values()) for p in prices):
            raise ValueError(
                "the budget limits `cost`, but the pilots have no price; add one, such as"
                " price = { cpu_hour = 0.04 }"
            )
        return self

    @property
    def can_separate_users(self) -> bool:
        """Whether the backend starts a `Program` that has `separate_users` as root, with a private token."""
        return False

    @property
    def can_use_other_images(self) -> bool:
        """Whether the backend starts a `Program` that has `inside`, and stores `Pilot.made_for`."""
        return False

    @property
    def can_run_as_user(self) -> bool:
        """Whether the backend starts a `Program` that has an `account`, and stores `Pilot.made_for`."""
        return False

    @property
    def can_drain(self) -> bool:
        """False if these settings rule it out, although the backend has a `drain` method."""
        return True

    def problems(self, flavor: str, pilot: PilotSettings) -> list[str]:
        """The flavor's pilot settings that this backend does not support, each with its remedy."""
        return []
