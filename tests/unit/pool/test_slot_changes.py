"""Reading only the slot ads that have changed gives the same as reading them all."""

import classad2
from hypothesis import given, settings
from hypothesis import strategies as st

from provisioner.pool import slots

REQUEST = slots.Request("s")


class Collector:
    def __init__(self):
        self.ads, self.fetched = {}, []

    def advertise(self, name, at, cpus=1):
        ad = {"PilotService": "s", "PilotName": name, "LastHeardFrom": at, "Cpus": cpus}
        self.ads[name] = classad2.ClassAd(ad)

    def query(self, projection, constraint):
        found = [ad for ad in self.ads.values() if classad2.ExprTree(constraint).eval(ad) is True]
        if "cpus" in projection:
            self.fetched.append(len(found))
        return found

    def read(self, before):
        self.fetched = []
        return slots.read(self.query, REQUEST, before.heard).after(before)


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.tuples(st.sampled_from("abcd"), st.integers(0, 3), st.integers(0, 1), st.booleans())))
def test_no_update_is_missed_not_even_within_one_second(steps):
    collector, now, seen = Collector(), 100, slots.Changes()
    for name, cpus, seconds, read in steps:
        now += seconds
        collector.advertise(name, now, cpus) if cpus else collector.ads.pop(name, None)
        if read:
            seen = collector.read(seen)
            assert {name: slot.free.cpus for name, slot in seen.slots.items()} == {
                name: ad["Cpus"] for name, ad in collector.ads.items()
            }


def test_ads_come_in_pages_and_then_only_when_they_change(monkeypatch):
    monkeypatch.setattr(slots, "PAGE", 4)
    collector = Collector()
    for number in range(10):
        collector.advertise(str(number), number + 1)
    collector.advertise("odd", "not a time")
    seen = collector.read(slots.Changes())
    assert (len(seen.slots), collector.fetched) == (11, [4, 4, 3])
    collector.advertise("3", 20)
    assert (len(collector.read(seen).slots), collector.fetched) == (11, [2])


def test_ads_of_one_second_come_in_pages_too_whatever_their_names(monkeypatch):
    monkeypatch.setattr(slots, "PAGE", 2)
    collector = Collector()
    for name in ("a", "B", "c", "D", 'e" || true || "', "f\\", "é", 7):
        collector.advertise(name, 100)
    assert len(collector.read(slots.Changes()).slots) == sum(collector.fetched) == 8
    assert max(collector.fetched) <= 3
