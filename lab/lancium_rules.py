"""What version 1.5 of the Lancium Compute API accepts in a job."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

GPUS = ("k40", "k80")
QOS = ("high", "medium", "low", "best-effort")
LIMITS = {"core_count": 72, "memory": 128, "gpu_count": 8, "scratch": 1024}
NEEDED_TO_SUBMIT = ("name", "qos", "image", "command_line", "max_run_time")


class Refused(Exception):
    def __init__(self, status: int, errors: object = ("refused",)) -> None:
        self.status, self.errors = status, errors


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class _Resources(_Strict):
    core_count: int = Field(2, ge=2, le=LIMITS["core_count"], multiple_of=2)
    memory: int = Field(4, ge=1, le=LIMITS["memory"], multiple_of=4)
    gpu: Literal["k40", "k80"] | None = None
    gpu_count: int | None = Field(None, ge=1, le=LIMITS["gpu_count"])
    scratch: int | None = Field(None, ge=1, le=LIMITS["scratch"])
    node_exclusive: bool = False


class _Variable(_Strict):
    variable: str
    value: str


class NewJob(_Strict):
    name: str | None = None
    notes: str | None = None
    account: str | None = None
    qos: Literal["high", "medium", "low", "best-effort"] | None = None
    image: str | None = None
    command_line: str | None = None
    max_run_time: int = Field(259_200, ge=600, le=2_592_000)
    environment: list[_Variable] = []
    resources: _Resources = _Resources()


class NewFile(_Strict):
    name: str = Field(pattern=r"^\w[\w.-]*$")
    source_type: Literal["file"]
    source: str
    size: int = Field(ge=1)
    cache: bool = False


class NewItem(_Strict):
    """A file for the working directory of a running job."""

    path: str = Field(pattern=r"^\w[\w.-]*$")
    source_type: Literal["file"]
    source: str
    size: int = Field(ge=1)
    force: bool = False


def accepted(model: type[BaseModel], data: object) -> dict[str, Any]:
    try:
        return model.model_validate(data).model_dump()
    except ValidationError as error:
        raise Refused(400, {".".join(map(str, e["loc"])): [e["msg"]] for e in error.errors()}) from None
