"""What the ledger counts. tests/lab/test_ledger_postgresql.py runs `Behaviour` on PostgreSQL."""

import math
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import func, select

from ledgers import ALWAYS, BACKEND, DAY, PRICE, SCHEDD, T, at, batch, cpu_hours, pilot, run
from provisioner.config.costs import Price
from provisioner.ledger import rolling_up, tables
from provisioner.ledger.answers import LedgerError, NoLedger
from provisioner.ledger.database import Database
from provisioner.ledger.records import Batch, Cursor, Gap, Sample, Source
from provisioner.ledger.store import Ledger
from provisioner.usage import HOUR, Amounts, Period, Spent


def rows_in(ledger, table):
    with ledger._begin() as connection:
        return connection.scalar(select(func.count()).select_from(table))


def spent(ledger, hours, per="month"):
    return ledger.spent({"cloud": per}, at(hours))["cloud"]


class World:
    """Pilots, runs, gaps and prices in whole hours, so that the right sums can be counted hour by hour."""

    END = 72

    def __init__(self, seed):
        chance = self.chance = random.Random(seed)
        self.pilots, self.runs = [], []
        for number in range(12):
            placed = chance.randrange(60)
            ended = placed + chance.randrange(1, 40)
            self.pilots.append((f"p{number}", placed, ended))
            for slot in range(chance.randrange(5)):
                start = chance.randrange(placed, ended)
                self.runs.append(
                    (
                        f"{number}.{slot}",
                        start,
                        start + chance.randrange(30),
                        chance.choice("abc"),
                        f"p{number}",
                    )
                )
        self.gaps = [(start, start + chance.randrange(1, 6)) for start in chance.sample(range(55), 3)]
        self.prices = [
            Price(cpu_hour=chance.randrange(1, 4), pilot_hour=chance.randrange(3))
            for _ in range(self.END // 6)
        ]

    def batches(self):
        """Each record comes late, or with a wrong end, or not at all. The last batch has the truth."""
        yield batch(0, price=self.prices[0])
        for now in range(6, self.END + 1, 6):
            is_last = now == self.END

            def told(start, end, now=now, is_last=is_last):
                if end > now:
                    return None
                return end if is_last else self.chance.choice([None, end, self.chance.randint(start, now)])

            records = [
                pilot(name, start, told(start, end)) for name, start, end in self.pilots if start <= now
            ]
            records += [
                run(job, start, told(start, end), *rest)
                for job, start, end, *rest in self.runs
                if start <= now
            ]
            records += [
                Gap(SCHEDD, at(start), at(told(start, end) or start), "lost") for start, end in self.gaps
            ]
            records = [each for each in records if is_last or self.chance.random() < 0.6]
            yield batch(now, *records, price=self.prices[now // 6 - 1])

    def costs(self):
        sums = Counter()
        for hour in range(self.END):
            price = self.prices[hour // 6]
            nobody = "unknown" if any(start <= hour < end for start, end in self.gaps) else "idle"
            live = {name for name, start, end in self.pilots if start <= hour < end}
            sums[nobody] += len(live) * (4 * price.cpu_hour + price.pilot_hour)
            for _, start, end, user, name in self.runs:
                if start <= hour < end and name in live:
                    sums[user] += price.cpu_hour + price.pilot_hour / 4
                    sums[nobody] -= price.cpu_hour + price.pilot_hour / 4
        return +sums


class Behaviour:
    @pytest.fixture
    def ledger(self, database):
        return Ledger(database)

    def test_users_and_idle_time_add_up_to_what_pilots_held(self, ledger):
        records = [
            pilot("p", 20, 30),
            pilot("queued", None),
            run("1.0", 21, 27, project="x", accounting_group="g"),
        ]
        ledger.write(batch(31, *records, run("2.0", 22, 24, "bob@lab", cpus=2, memory_mib=4096)))
        assert cpu_hours(ledger) == {"alice@lab": 6, "bob@lab": 4, "idle": 30}
        assert cpu_hours(ledger, field="cost") == {"alice@lab": 1.26, "bob@lab": 0.88, "idle": 6.66}
        assert cpu_hours(ledger, "project") == {"": 4, "x": 6, "idle": 30}
        assert cpu_hours(ledger, "group", field="gib_hours") == {"": 8, "g": 6, "idle": 66}
        assert cpu_hours(ledger, "day") == {"2026-03-10": 7, "2026-03-11": 3, "idle": 30}
        assert cpu_hours(ledger, "flavor", user="bob@lab") == {"cpu": 4}
        assert cpu_hours(ledger, backend="other") == {}
        second_day = ledger.usage(Period(at(25), at(26)), [])
        assert second_day.period == (at(24), at(48))
        assert second_day.total == pytest.approx((24, 48, 0, 6 * 0.88))
        assert spent(ledger, 31).amounts == pytest.approx((40, 0, 8.8))

    def test_what_is_open_counts_up_to_its_cursor_and_is_read_back(self, ledger, database):
        ledger.write(
            batch(2, pilot("p", 0), run("1.0", 1), pilot("ended", 0, 1), run("0.0", 0, 1, pilot="ended"))
        )
        ledger.write(Batch(at(2.1), cursors={BACKEND: Cursor(at(2.1)), SCHEDD: Cursor(at(1))}))
        assert cpu_hours(ledger) == {"alice@lab": 2, "idle": 10, "unknown": 0.4}
        unfinished = Ledger(database).unfinished()
        assert (unfinished.pilots, unfinished.runs) == ([pilot("p", 0)], [run("1.0", 1)])
        assert unfinished.cursors == {BACKEND: (at(2.1), ""), SCHEDD: (at(2), "read to 2")}
        assert unfinished.written == at(2.1)

    def test_an_end_can_move_both_ways_but_an_older_batch_does_not_move_it(self, ledger):
        for now, end, alice in [(5, None, 5), (6, 6, 6), (7, 3, 3), (8, None, 3), (6.5, 6, 3), (9, 4, 4)]:
            ledger.write(batch(now, pilot("p", 0), run("1.0", 0, end)))
            assert cpu_hours(ledger)["alice@lab"] == alice
        ledger.write(batch(10, pilot("p", None, 2, cause="preempted", registered=at(0.2))))
        ledger.write(batch(11, pilot("p", None, log="bye", registered=at(0.3))))
        assert cpu_hours(ledger) == {"alice@lab": 2, "idle": 6}
        story = ledger.pilot("p")
        assert story.pilot == pilot("p", 0, 2, cause="preempted", log="bye", registered=at(0.2))
        assert (story.runs, story.run_count, story.held.cpu_hours) == ((run("1.0", 0, 4),), 1, 8)

    def test_a_run_counts_only_within_a_known_pilot(self, ledger):
        ledger.write(batch(10, run("1.0", -500, 500, cpus=1000, gpus=8)))
        assert cpu_hours(ledger) == {}
        ledger.write(batch(11, pilot("p", 2, 5)))
        assert (cpu_hours(ledger)["alice@lab"], ledger.usage(ALWAYS).total.gpu_hours) == (12, 0)

    @pytest.mark.parametrize("seed", range(4))
    def test_any_order_of_corrections_gives_the_true_sums(self, ledger, seed):
        world = World(seed)
        batches = list(world.batches())
        for number, each in enumerate(batches):
            ledger.write(each)
            ledger.write(world.chance.choice(batches[: number + 1]))
        assert cpu_hours(ledger, field="cost") == pytest.approx(world.costs())
        assert spent(ledger, world.END).amounts.cost == pytest.approx(world.costs().total())

    def test_replicas_that_start_and_write_at_once_count_nothing_twice(self, database):
        world = World(9)

        def replica(_):
            ledger = Ledger(database)
            for each in batches:
                ledger.write(each)

        batches = list(world.batches())
        with ThreadPoolExecutor(3) as threads:
            list(threads.map(replica, range(3)))
        assert cpu_hours(Ledger(database), field="cost") == pytest.approx(world.costs())

    def test_spent_counts_exactly_up_to_the_backends_cursor(self, ledger):
        ledger.write(batch(20, pilot("old", 0), pilot("new", 18), pilot("elsewhere", 0, backend="other")))
        ledger.write(batch(30, pilot("newer", 22), pilot("newest", 29), price=Price(cpu_hour=1)))
        assert spent(ledger, 30).amounts == pytest.approx((4 * 51, 0, 22 * 0.88 + 29 * 4))
        ledger.write(Batch(at(40), [pilot("old", 0, 35), pilot("later", 33)]))
        day = Period(at(24), at(48))
        assert spent(ledger, 40, "day") == Spent(day, at(30), Amounts(4 * 19, 0, 4 * 19))
        assert spent(ledger, 50, "day") == Spent(Period(at(48), at(72)), at(48))

    def test_a_first_price_does_not_change_what_is_already_counted(self, ledger):
        ledger.write(batch(5, pilot("p", 0, 4), price=None))
        ledger.write(batch(8, pilot("p", 0, 7), price=PRICE))
        assert cpu_hours(ledger, field="cost") == {"idle": 2 * 0.88}

    def test_gaps_are_listed_and_their_time_is_not_called_idle(self, ledger):
        ledger.write(batch(1, pilot("p", 0), run("1.0", 0)))
        lost, elsewhere = (
            Gap(SCHEDD, at(2), at(4), "rotated"),
            Gap(Source("backend", "other"), at(5), at(6), "down"),
        )
        ledger.write(batch(10, lost, elsewhere))
        assert cpu_hours(ledger) == {"alice@lab": 10, "idle": 24, "unknown": 6}
        first, *middle, last = ledger.usage(Period(T, at(24)), now=at(12)).gaps
        assert (first[1:3], middle, last[1:3]) == ((T, at(1)), [lost, elsewhere], (at(10), at(12)))
        assert ledger.usage(Period(T, at(24)), backend="cloud", now=at(10)).gaps == (first, lost)
        ledger.write(batch(10, lost._replace(end=lost.start)))
        assert cpu_hours(ledger) == {"alice@lab": 10, "idle": 30}

    def test_rolling_up_keeps_every_hour_and_counts_none_twice(self, ledger, monkeypatch):
        monkeypatch.setattr(rolling_up, "LONGEST_STEP", 20 * DAY)
        projects = [run(f"2.{number}", 0, 1, "eve@lab", "big", project=f"p{number}") for number in range(150)]
        old = [pilot("p", 20, 30), run("1.0", 20, 30), pilot("big", 0, 1, cpus=150), *projects, Sample(T, 1)]
        ledger.write(batch(31, *old, pilot("long", 0, cpus=1), Gap(SCHEDD, at(-5), at(-4), "old")))
        for days in (20, 40, 41):
            ledger.write(batch(24 * days))
        assert [rows_in(ledger, table) for table in (tables.pilots, tables.runs, tables.samples)] == [1, 0, 0]
        ledger.write(batch(24 * 41, *old, pilot("long", 0, 24 * 40, cpus=1)))
        right = {"alice@lab": 10, "eve@lab": 150, "idle": 30 + 24 * 40}
        assert cpu_hours(ledger) == right
        assert (
            len(cpu_hours(ledger, "project", user="eve@lab")),
            cpu_hours(ledger, "project")["(other)"],
        ) == (101, 50)

        for days in range(60, 480, 20):
            ledger.write(batch(24 * days, *old[:2]))
        assert cpu_hours(ledger) == right
        assert cpu_hours(ledger, "day", user="alice@lab") == {"2026-03": 10}
        assert ledger.usage(Period(T, T + DAY)).period == Period.around(T, "month")
        monkeypatch.setattr(rolling_up, "MONTHS_KEPT", 100 * DAY)
        for days in (480, 500):
            ledger.write(batch(24 * days))
        assert [rows_in(ledger, table) for table in (tables.pilots, tables.totals, tables.gaps)] == [0, 0, 0]

    def test_runs_on_a_pilot_that_it_does_not_have_are_a_gap_until_it_has(self, ledger):
        def gaps():
            return [(gap.start, gap.end) for gap in ledger.usage(Period(T, T + DAY), now=at(9)).gaps]

        ledger.write(batch(0))
        ledger.write(batch(9, run("1.0", 1, 3), run("2.0", 2, 4), run("3.0", 6, 7)))
        assert (cpu_hours(ledger), gaps()) == ({}, [(at(1), at(4)), (at(6), at(7))])
        ledger.write(batch(9, pilot("p", 0, 8)))
        assert (cpu_hours(ledger), gaps()) == ({"alice@lab": 5, "idle": 27}, [])

    def test_a_gap_ends_no_later_than_its_batch(self, ledger):
        ledger.write(batch(0))
        ledger.write(batch(2, Gap(SCHEDD, at(1), 9e9, "from a forged time"), pilot("p", 0)))
        ledger.write(batch(10, pilot("p", 0, 10)))
        assert cpu_hours(ledger) == {"idle": 36, "unknown": 4}

    def test_recent_pilots_and_runs_are_listed_newest_first(self, ledger):
        pilots = [pilot("a", 0, 5, cause="idle"), pilot("b", 1, backend="other"), pilot("c", 2)]
        runs = [run("1.0", 0, 1, pilot="a"), run("1.0", 2, pilot="c"), run("2.0", 1, None, "bob@lab", "b")]
        ledger.write(batch(6, *pilots, *runs))
        assert ledger.pilots() == pilots[::-1]
        assert ledger.pilots(limit=1, offset=1) == ledger.pilots(backend="other") == [pilots[1]]
        assert (ledger.pilots(user="alice@lab"), ledger.pilots(causes=["idle"])) == (pilots[::-2], pilots[:1])
        assert ledger.runs("alice@lab") == ledger.job_runs("1.0") == runs[1::-1]
        assert (ledger.users(), ledger.pilot("none")) == (["alice@lab", "bob@lab"], None)

    def test_the_chart_has_means_and_no_point_where_there_was_no_cycle(self, ledger):
        samples = [
            Sample(T + second, second % 30, busy=2)
            for second in range(0, 7200, 15)
            if not 1800 <= second < 3600
        ]
        ledger.write(batch(2, *samples, *samples))
        series = ledger.series(Period(T, at(2)), 4)
        assert (series.step, series.samples) == (
            1800,
            tuple(Sample(at(hour), 7.5, busy=2) for hour in (0, 1, 1.5)),
        )
        assert len(ledger.series(Period(T, T + HOUR - 1)).samples) == 120

    def test_no_text_or_number_of_a_job_makes_a_batch_fail(self, ledger):
        chance = random.Random(1)
        noise = "".join(chr(chance.randrange(0x10000, 0x20000)) for _ in range(100_000))
        texts = ["a\0b", "\udc80", "'); DROP TABLE runs; -- %s :x", noise]
        runs = [
            run(f"1.{n}", 0, 1, text, project=text, accounting_group=text) for n, text in enumerate(texts)
        ]
        numbers = [math.nan, math.inf, -1, 1e300, 2**70]
        runs += [
            run(f"2.{n}", cpus=bad, memory_mib=bad)._replace(start=bad, end=bad)
            for n, bad in enumerate(numbers)
        ]
        for _ in range(2):
            ledger.write(batch(2, pilot("p", 0, 1, detail=noise, log=noise + "\0end"), *runs))
        assert [cpu_hours(ledger, "day", user=text) for text in texts] == [{"2026-03-10": 1}] * 4
        assert ledger.usage(Period(-1e300, 1e300)).total.cpu_hours == 4
        assert ledger.pilot("p").pilot.log == noise[-3996:] + "\ufffdend"

    def test_the_migrations_make_the_tables_that_the_code_uses(self, ledger):
        with pytest.raises(NoLedger):
            ledger.usage(ALWAYS)
        with ledger._begin(write=True) as connection:
            context = MigrationContext.configure(connection, opts={"version_table": tables.VERSION_TABLE})
            assert (compare_metadata(context, tables.metadata), context.get_current_revision()) == (
                [],
                tables.FORMAT,
            )

    def test_a_newer_version_is_refused_even_by_a_running_writer(self, ledger):
        ledger.write(batch(1, pilot("p", 0, 1)))
        with ledger._begin(write=True) as connection:
            connection.exec_driver_sql("UPDATE ledger_version SET version_num = '9999'")
        for call in (lambda: ledger.write(batch(2)), ledger.users):
            with pytest.raises(LedgerError, match=r"from a newer version \(format 9999.*run that version"):
                call()

    def test_a_batch_that_fails_leaves_nothing(self, ledger):
        ledger.write(batch(1))
        with pytest.raises(AttributeError):
            ledger.write(replace(batch(2, pilot("p", 0, 1)), samples=[None]))
        assert (cpu_hours(ledger), ledger.unfinished().cursors[SCHEDD].until) == ({}, at(1))


class TestSQLite(Behaviour):
    @pytest.fixture
    def database(self, tmp_path):
        return Database(str(tmp_path / "a ledger?%20#é.db"))


def test_a_ledger_in_memory_serves_all_threads_and_keeps_two_days():
    ledger, world = Ledger(Database()), World(3)

    def write_and_read(_):
        for each in batches:
            ledger.write(each)
            ledger.usage(ALWAYS)

    batches = list(world.batches())[:5]
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(write_and_read, range(2)))
    before = cpu_hours(ledger)
    ledger.write(batch(24, pilot("brief", 0, 1)))
    ledger.write(Batch(at(50)))
    assert (ledger.pilot("brief"), cpu_hours(ledger)["idle"]) == (None, before["idle"] + 4)
