"""Writes a batch.

Each row of a pilot or a run says what it has added to the totals. When the row changes, that is taken away
and the new amount is added, in the same transaction. So nothing is counted twice.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from sqlalchemy import BindParameter, Connection, Select, bindparam, insert, select, update

from provisioner.ledger import rolling_up, rows, tables, unknown_time
from provisioner.ledger.cleaning import clean, clean_name
from provisioner.ledger.counting import PriceHistory, Span, Sums
from provisioner.ledger.periods import without
from provisioner.ledger.records import Batch
from provisioner.ledger.rows import Progress, Row
from provisioner.model import FlavorId

SAMPLE_STEP = 5  # seconds; a later sample in the same step replaces the earlier one
_KEYS_PER_QUERY = 500
_EARLIEST_STAYS = ("registered", "retiring")

_KEYS: BindParameter[str] = bindparam("keys", expanding=True)
_PILOTS = select(tables.pilots).where(tables.pilots.c.name.in_(_KEYS))
_RUNS_OF_JOBS = select(tables.runs).where(tables.runs.c.job.in_(_KEYS))
_RUNS_OF_PILOTS = select(tables.runs).where(tables.runs.c.pilot.in_(_KEYS))
_SET_PROGRESS = update(tables.progress)


def write(connection: Connection, batch: Batch, before: Progress | None, detail_kept: float) -> None:
    if not before:
        before = Progress(batch.at, batch.at, rolling_up.horizon_at(batch.at, detail_kept))
        connection.execute(insert(tables.progress), before._asdict())
    now = before._replace(written=max(before.written, batch.at))
    prices = _write_prices(connection, batch, before)
    if batch.gaps:
        _write_gaps(connection, batch, now, prices)
    if spans := _write_pilots_and_runs(connection, batch, now):
        sums = Sums(prices, unknown_time.in_gaps(connection, min(span.start or 0 for span, _ in spans)))
        for span, sign in spans:
            sums.add_span(span, sign)
        rows.add_to_totals(connection, sums)
    _write_cursors(connection, batch)
    samples = [clean(sample._asdict()) for sample in batch.samples]
    steps = {int(sample["time"] // SAMPLE_STEP * SAMPLE_STEP): sample for sample in samples}
    rows.store(connection, tables.samples, (sample | {"time": time} for time, sample in steps.items()))
    horizon = rolling_up.roll_up(connection, now, detail_kept)
    connection.execute(_SET_PROGRESS, now._replace(horizon=horizon)._asdict())


def _write_prices(connection: Connection, batch: Batch, before: Progress) -> PriceHistory:
    """A new price never applies to time that is in the totals, so that can always be taken away exactly."""
    history, changes = rows.prices(connection), []
    for flavor, price in batch.prices.items():
        flavor = FlavorId(*map(clean_name, flavor))
        if flavor not in history:
            since = before.written if _has_totals(connection, flavor) else 0
        elif vars(price) != vars(history[flavor][-1][1]) and batch.at >= before.written:
            since = before.written
        else:
            continue
        changes.append(flavor._asdict() | vars(price) | {"since": since})
    rows.store(connection, tables.prices, changes)
    return rows.prices(connection) if changes else history


def _has_totals(connection: Connection, flavor: FlavorId) -> bool:
    c = tables.totals.c
    query = (
        select(c.day).where(c.kind.in_(["held", "idle", "unknown"])).filter_by(**flavor._asdict()).limit(1)
    )
    return connection.execute(query).first() is not None


def _write_pilots_and_runs(connection: Connection, batch: Batch, now: Progress) -> list[tuple[Span, int]]:
    """Returns what to add to the totals, or to take from them."""
    spans: list[tuple[Span, int]] = []
    given_pilots = [clean(pilot._asdict()) for pilot in batch.pilots]
    given_runs = [clean(run._asdict()) for run in batch.runs]

    old_runs = {
        _run_key(row): row for row in _find(connection, _RUNS_OF_JOBS, {r["job"] for r in given_runs})
    }
    runs = _merged(given_runs, old_runs, _run_key, batch.at, now.horizon)

    names = {pilot["name"] for pilot in given_pilots} | {run["pilot"] for run in runs.values()}
    old_pilots = {row["name"]: row for row in _find(connection, _PILOTS, names)}
    pilots = _merged(given_pilots, old_pilots, lambda row: row["name"], batch.at, now.horizon)
    for pilot in pilots.values():
        _count_pilot(pilot, now.written)
    moved = _recount(spans, old_pilots, pilots, rows.pilot_span)
    rows.store(connection, tables.pilots, pilots.values())

    for row in _find(connection, _RUNS_OF_PILOTS, moved):
        old_runs[_run_key(row)] = row
        runs.setdefault(_run_key(row), dict(row))
    for run in runs.values():
        _count_run(run, pilots.get(run["pilot"]) or old_pilots.get(run["pilot"]), now.written)
    _recount(spans, old_runs, runs, rows.run_span)
    rows.store(connection, tables.runs, (row for key, row in runs.items() if row != old_runs.get(key)))
    users = {run["user"] for key, run in runs.items() if key not in old_runs}
    rows.store(connection, tables.users, ({"name": name, "written": now.written} for name in users))
    return [(span, sign) for span, sign in spans if span.start is not None and span.end is not None]


def _run_key(run: Row) -> tuple[str, str, float]:
    return run["job"], run["schedd"], run["start"]


def _find(connection: Connection, query: Select[Any], keys: Collection[str]) -> Iterator[dict[str, Any]]:
    listed = list(keys)
    for first in range(0, len(listed), _KEYS_PER_QUERY):
        result = connection.execute(query, {"keys": listed[first : first + _KEYS_PER_QUERY]})
        names = list(result.keys())
        yield from [dict(zip(names, row, strict=True)) for row in result.all()]


def _merged(
    given: Sequence[dict[str, Any]],
    stored: Mapping[Any, Row],
    key: Callable[[Row], Any],
    at: float,
    horizon: float,
) -> dict[Any, dict[str, Any]]:
    """The rows of the given records. The newer batch wins, in each field that it knows."""
    merged: dict[Any, dict[str, Any]] = {}
    for fields in given:
        fields["written"] = at
        if not (known := merged.get(key(fields)) or stored.get(key(fields))):
            merged[key(fields)] = fields | {"horizon": horizon}
            continue
        older, newer = (known, fields) if at >= known["written"] else (fields, known)
        row = {**known, **{name: newer[name] or older[name] or newer[name] for name in fields}}
        for name in _EARLIEST_STAYS:
            if known.get(name) and fields[name]:
                row[name] = min(known[name], fields[name])
        merged[key(fields)] = row
    return merged


def _count_pilot(pilot: dict[str, Any], now: float) -> None:
    start = pilot["started"] if pilot["placed"] is None else pilot["placed"]
    pilot["counted_from"] = None if start is None else max(start, pilot["horizon"])
    pilot["counted_until"] = None if pilot["ended"] is None else min(pilot["ended"], now)


def _count_run(run: dict[str, Any], pilot: Row | None, now: float) -> None:
    """A run counts only within its pilot. Its owner can write its times and its size."""
    ends = [end for end in (run["end"], pilot["counted_until"] if pilot else None) if end is not None]
    run["counted_until"] = min(*ends, now) if ends else None
    if pilot:
        run.update({name: min(run[name], pilot[name]) for name in ("cpus", "memory_mib", "gpus")})
        run.update(backend=pilot["backend"], flavor=pilot["flavor"], share=run["cpus"] / (pilot["cpus"] or 1))
        start = pilot["counted_from"]
        run["counted_from"] = None if start is None else max(start, run["start"], run["horizon"])
    elif "backend" not in run:
        run.update(backend="", flavor="", share=0, counted_from=None)


def _recount(
    spans: list[tuple[Span, int]], old: Mapping[Any, Row], new: Mapping[Any, Row], span: Callable[[Row], Span]
) -> list[Any]:
    """Returns the keys of the rows that now count differently."""
    changed = []
    for key, row in new.items():
        was, now = span(old[key]) if key in old else None, span(row)
        if was != now:
            changed.append(key)
            spans += [(now, 1), (was, -1)] if was else [(now, 1)]
    return changed


def _write_cursors(connection: Connection, batch: Batch) -> None:
    stored = rows.cursors(connection) if batch.cursors else {}
    moved = [
        clean(source._asdict()) | {"until": min(cursor.until, batch.at), "position": cursor.position}
        for source, cursor in batch.cursors.items()
        if source not in stored or min(cursor.until, batch.at) >= stored[source].until
    ]
    rows.store(connection, tables.cursors, moved)


def _write_gaps(connection: Connection, batch: Batch, now: Progress, prices: PriceHistory) -> None:
    since = min(gap.start for gap in batch.gaps)
    before = unknown_time.in_gaps(connection, since)
    for gap in {(gap.source, gap.start): gap for gap in batch.gaps}.values():
        key = clean(gap.source._asdict() | {"start": gap.start})
        known = connection.execute(select(tables.gaps).filter_by(**key)).first()
        if not known or known.written <= batch.at:
            rest = {"end": max(gap.start, min(gap.end, batch.at)), "why": gap.why, "written": batch.at}
            rows.store(connection, tables.gaps, [key | clean(rest) | {"horizon": (known or now).horizon}])
    after, sums = unknown_time.in_gaps(connection, since), Sums(prices)
    for periods, others, sign in ((after, before, 1), (before, after, -1)):
        for period in without(periods, others):
            unknown_time.move(connection, sums, period, sign)
    rows.add_to_totals(connection, sums)
