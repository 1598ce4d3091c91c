"""One submitter's classes take no room from another's. The lab has the same with a real schedd."""

from collections import Counter

import classad2
import pytest

from provisioner.model import JobClass, Queue
from provisioner.pool import ads, class_limit, slot_attributes
from provisioner.pool.classes import GroupedAd, submitter_of

LIMIT = 20


def classes(owner, count, group="undefined"):
    """Each has two jobs. `group` is ClassAd text, in which {} is the number of the class."""
    return [
        f'Owner = "{owner}"; AccountingGroup = {group.format(number)}; Size = {number}'
        for number in range(count)
    ]


def read(*queue):
    """The classes that are kept and the jobs that are left out, by submitter, and the number of queries."""
    jobs, queries = [classad2.ClassAd(f"[{text}]") for some in queue for text in some], []

    def query(constraint, names, limit):
        queries.append(constraint)
        chosen = (ads.lines(job) for job in jobs if classad2.ExprTree(constraint).eval(job) is True)
        counts = Counter("; ".join(f"{name} = {lines[name.lower()]}" for name in names) for lines in chosen)
        found = [
            classad2.ClassAd(f'[{text}; JobCount = {2 * n}; JobIds = "1.0"]') for text, n in counts.items()
        ]
        return [GroupedAd(ad, ads.lines(ad)) for ad in (found[:limit] if limit > 0 else found)]

    reply = class_limit.read(
        lambda constraint: query(constraint, ["Owner", "AccountingGroup", "Size"], LIMIT),
        lambda names, limit: query("true", names, limit),
        LIMIT,
    )
    left_out = {submitter_of(each.total.ad): each.jobs for each in reply.left_out}
    assert 2 * len(reply.groups) + sum(left_out.values()) == 2 * len(jobs)
    return Counter(submitter_of(each.ad) for each in reply.groups), left_out, len(queries)


def test_a_queue_within_the_limit_takes_one_query():
    assert read(classes("a", 15), classes("b", 4)) == ({"a": 15, "b": 4}, {}, 1)


def test_one_submitter_alone_gets_the_whole_limit():
    assert read(classes("a", 50)) == ({"a": 20}, {"a": 60}, 2)


@pytest.mark.parametrize(("order", "queries"), [(1, 3), (-1, 2)])
def test_small_submitters_get_all_their_classes_wherever_they_are_in_the_reply(order, queries):
    queue = [classes("a", 50), classes("b", 3), classes("c", 1)][::order]
    assert read(*queue) == ({"a": 16, "b": 3, "c": 1}, {"a": 68}, queries)


def test_several_large_submitters_share_what_the_small_ones_leave():
    kept, _, queries = read(*(classes(owner, 50) for owner in "abc"), classes("d", 2))
    assert (kept, queries) == ({"a": 6, "b": 6, "c": 6, "d": 2}, 5)


def test_the_number_of_queries_is_bounded():
    assert read(*(classes(owner, 30) for owner in "abcdefgh"))[2] <= 2 + 2 * class_limit.MOST_REPEATS


def test_accounting_groups_of_one_owner_share_its_part():
    kept, left_out, _ = read(classes("web", 50, '"g.a"'), classes("web", 2, '"g.b"'), classes("c", 3))
    assert (kept, left_out) == ({"g.a": 15, "g.b": 2, "c": 3}, {"g.a": 70})


@pytest.mark.parametrize("group", ['"g{}"', r'"a\" || true"', 'strcat("g", 1)'])
@pytest.mark.parametrize("most_submitters", [10, 1000])
def test_no_accounting_group_takes_room_from_another_owner(monkeypatch, group, most_submitters):
    monkeypatch.setattr(class_limit, "MOST_SUBMITTERS", most_submitters)
    kept, _, queries = read(classes("a", 50, group), classes("b", 8))
    assert (kept["b"], kept.total()) == (8, LIMIT)
    assert queries <= 7


def test_slot_attributes_are_shared_among_submitters():
    names = frozenset(f"a{number}" for number in range(1000))
    many = [JobClass("", 1, submitter="a", slot_attributes=names)] * 5
    popular = JobClass("", 1, submitter="a", slot_attributes=frozenset({"a999"}))
    other = JobClass("", 1, submitter="b", slot_attributes=frozenset({"x", "y"}))
    chosen = slot_attributes.read_by_jobs([Queue("ap", 0, (*many, popular, other))])
    assert len(chosen) == slot_attributes.MOST_ASKED
    assert {"a999", "x", "y"} <= chosen
