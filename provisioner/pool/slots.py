"""Our pilots' slots. Only the ads that have changed are fetched whole. Runs in a worker."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import pairwise

from provisioner import slot_names
from provisioner.expressions import literal
from provisioner.model import Shape, Slot, SlotAd
from provisioner.pool import ads, claims, names

PAGE = 500  # ads in one reply, each of which takes some 35 KiB until it has been read
_HEARD = "ifThenElse(isInteger(LastHeardFrom) || isReal(LastHeardFrom), LastHeardFrom, 0)"
_NAME = f'string({slot_names.NAME} ?: {slot_names.LEGACY_NAME} ?: "")'
_LONGEST_NAME = 253
_RESOURCES = ("cpus", "memory", "disk", "gpus")

# The matcher sets these itself, which lets pilots of every size, age, image and user share one ad.
SET_BY_MATCHER = frozenset(
    {prefix + name for name in _RESOURCES for prefix in ("", "total", "totalslot")}
    | {name.lower() for name in (slot_names.RETIRES, slot_names.DIES, slot_names.RESERVED)}
    | {slot_names.JOB_IMAGES.lower(), slot_names.USER.lower()}
    | {"availablegpus", "mycurrenttime"}
)
_NAMES = (slot_names.NAME, slot_names.LEGACY_NAME)
_STATE = [
    *(
        *_NAMES,
        "Machine",
        slot_names.IMAGE_VERSION,
        slot_names.CAN_DRAIN,
        slot_names.RETIRES,
        slot_names.DIES,
    ),
    *("State", "PartitionableSlot", "NumDynamicSlots", "NumDynamicSlotsTime", "JobStarts", "DaemonStartTime"),
    *("ChildEnteredCurrentState", *_RESOURCES, *(f"child{name}" for name in _RESOURCES)),
    *claims.ATTRIBUTES,
]


@dataclass(frozen=True)
class Request:
    service: str
    asked: frozenset[str] = frozenset()  # the attributes that matching needs
    legacy: bool = False  # the legacy provisioner's pilots too

    @property
    def constraint(self) -> str:
        ours = f"{slot_names.SERVICE} =?= {literal(self.service)}"
        if self.legacy:
            ours += f" || {slot_names.LEGACY_NAME} isnt undefined"
        return f"DynamicSlot =!= true && ({ours})"

    @property
    def wanted(self) -> frozenset[str]:
        asked = self.asked - SET_BY_MATCHER
        return asked | {f"gpus_{name}" for name in (*asked, "devicename", "capability", "globalmemorymb")}

    @property
    def projection(self) -> list[str]:
        return [*_STATE, "Requirements", "START", "WithinResourceLimits", *self.wanted]


@dataclass(frozen=True)
class Changes:
    heard: Mapping[str, float] = field(default_factory=dict)  # every pilot's LastHeardFrom
    slots: Mapping[str, Slot] = field(default_factory=dict)

    def after(self, before: "Changes") -> "Changes":
        """All slots: those of the last reading, `before`, with these changes applied."""
        slots = {name: before.slots[name] for name in self.heard if name in before.slots} | dict(self.slots)
        return Changes({name: at for name, at in self.heard.items() if name in slots}, slots)


def read(
    query: Callable[[list[str], str], list[ads.ClassAd]], request: Request, known: Mapping[str, float]
) -> Changes:
    """`known` is `heard` of the last reading for the same request."""
    heard: dict[str, float] = {}
    for lines in map(ads.lines, query([*_NAMES, "LastHeardFrom"], request.constraint)):
        heard[_name(lines)] = ads.number(lines.get("lastheardfrom"))
    # An ad that came in the same second as the last reading may have been replaced within it.
    latest = max(known.values(), default=0)
    due = [at for name, at in heard.items() if at != known.get(name) or at == latest]
    if not due:
        return Changes(heard)
    since = min(due)
    reader, slots = _AdReader(request.asked - SET_BY_MATCHER, request.wanted), {}
    for page in _pages([name for name, at in heard.items() if at >= since]):
        constraint = f"{request.constraint} && {_HEARD} >= {since} && {page}"
        for lines in map(ads.lines, query(request.projection, constraint)):
            slots[_name(lines)] = _slot(lines, reader.shared_ad(lines))
    return Changes(heard, slots)


def _pages(pilots: list[str]) -> Iterator[str]:
    """Ranges of names, which together hold every name. HTCondor compares strings without their case."""
    starts = ["", *(name[:_LONGEST_NAME] for name in sorted(pilots, key=str.lower)[PAGE::PAGE])]
    for start, end in pairwise(starts):
        yield f"{_NAME} >= {literal(start)} && {_NAME} < {literal(end)}"
    yield f"{_NAME} >= {literal(starts[-1])}"


def _name(lines: dict[str, str]) -> str:
    return (lines.get(slot_names.NAME.lower()) or lines.get(slot_names.LEGACY_NAME.lower(), "")).strip('"')


class _AdReader:
    """Finds the part of each slot ad that matters to matching. Most slots repeat an earlier one."""

    def __init__(self, asked: frozenset[str], wanted: frozenset[str]) -> None:
        self._asked = asked
        self._wanted = wanted
        self._read: dict[object, tuple[list[str], list[str]]] = {}
        self._ads: dict[object, SlotAd] = {}

    def shared_ad(self, lines: dict[str, str]) -> SlotAd:
        layout = (lines.get("start"), lines.get("requirements"), *lines)
        if (read := self._read.get(layout)) is None:
            roots = ["Requirements", "START", *(name for name in self._wanted if name in lines)]
            own, _ = ads.reach(roots, lambda name: None if name in SET_BY_MATCHER else lines.get(name))
            read = self._read[layout] = (sorted(own - names.ATTRIBUTES), sorted(own & names.ATTRIBUTES))
        common, unique = read
        content = (*unique, *common, *[lines[name] for name in common])
        if content not in self._ads:
            attributes = {name: ads.parsable(lines[name]) for name in common}
            key = ads.digest(ads.ad_text(attributes) + " ".join([*sorted(self._asked), "/", *unique]))
            attributes |= {name: names.similar(name, lines[name]) for name in unique}
            self._ads[content] = SlotAd(key, attributes, self._asked)
        return self._ads[content]


def _shape(cpus: float, memory: float, disk_kib: float, gpus: float) -> Shape:
    return Shape(max(0, int(cpus)), max(0, int(memory)), max(0, int(disk_kib // 1024)), max(0, int(gpus)))


def _slot(lines: dict[str, str], ad: SlotAd) -> Slot:
    free = _shape(*[ads.number(lines.get(name)) for name in _RESOURCES])
    running = max(0, int(ads.number(lines.get("numdynamicslots"))))
    if lines.get("partitionableslot") != "true" and lines.get("state", '"Unclaimed"') != '"Unclaimed"':
        free, running = Shape(), 1
    return Slot(
        ad,
        free,
        running,
        max(0, int(ads.number(lines.get("jobstarts")))),
        ads.number(lines.get(slot_names.RETIRES.lower()), float("inf")),
        ads.number(lines.get(slot_names.DIES.lower()), float("inf")),
        _claims(lines) if running else (),
        ads.number(lines.get("numdynamicslotstime")),
        names.of_pilot(lines),
        int(ads.number(lines.get(slot_names.IMAGE_VERSION.lower()))),
        lines.get(slot_names.CAN_DRAIN.lower()) == "true",
        claims.held(lines) if running else (),
    )


def _claims(lines: dict[str, str]) -> tuple[tuple[float, Shape], ...]:
    def column(name: str) -> list[float]:
        return [ads.number(item) for item in lines.get(f"child{name}", "").strip("{ }").split(",")]

    times = column("enteredcurrentstate")
    columns = [column(name) + [0] * len(times) for name in _RESOURCES]
    return tuple((at, _shape(*sizes)) for at, *sizes in zip(times, *columns, strict=False) if at)
