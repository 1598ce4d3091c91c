"""Which fits are computed again, and which are kept."""

from dataclasses import replace

from provisioner.model import Fit, Flavor, JobClass, Queue, Shape, SlotAd, SlotTemplate, Verdict
from provisioner.pool.fitting import FlavorDescription
from provisioner.pool.known_fits import REFIT_AFTER, KnownFits

A, B = (FlavorDescription(Flavor("b", name, Shape(8, 8192, 8192)), SlotTemplate({})) for name in "ab")
WITH_AD = replace(B, ads=(SlotAd("1", {}, frozenset()),))
YES, NO = Fit(Verdict.YES), Fit(Verdict.NO)


def queues(count=1):
    return [Queue("ap", 0, (JobClass("key", count, ad="[]"),))]


def due(known, flavors, now=0):
    known.update(queues(), flavors, now)
    return [[flavor.flavor for flavor in each.flavors] for each in known.due()]


def evaluate(known, fit=YES, now=0):
    for each in list(known.due()):
        known.store(each, [fit] * len(each.flavors), now)


def attached(known, count=1):
    return known.attach(queues(count))[0].classes[0]


def evaluated():
    known = KnownFits()
    assert due(known, [A, B]) == [["a", "b"]]
    assert attached(known).blocked == ("not_evaluated", "")
    evaluate(known)
    return known


def test_nothing_is_done_again_for_what_has_not_changed():
    known = evaluated()
    first = attached(known)
    assert due(known, [replace(A), replace(B)], REFIT_AFTER) == []
    assert attached(known) is first
    assert attached(known, count=2).count == 2
    assert attached(known, count=2).fits is first.fits
    assert due(known, [A, B], REFIT_AFTER + 1) == [["a", "b"]]


def test_a_fit_to_older_slot_ads_is_used_until_it_is_replaced():
    known = evaluated()
    assert due(known, [A, WITH_AD], 100) == [["b"]]
    assert list(attached(known).fits.values()) == [YES, YES]
    evaluate(known, NO, 100)
    assert list(attached(known).fits.values()) == [YES, NO]
    assert due(known, [A, WITH_AD], REFIT_AFTER + 1) == [["a", "b"]]


def test_a_fit_to_older_settings_is_never_used():
    known = evaluated()
    assert due(known, [A, replace(B, lifetime=1)]) == [["b"]]
    assert attached(known).blocked
    [under_way] = known.due()
    due(known, [A, replace(B, lifetime=2)])
    known.store(under_way, [YES], 0)
    assert attached(known).blocked
    evaluate(known, NO)
    assert list(attached(known).fits.values()) == [YES, NO]


def test_flavors_come_and_go():
    known = evaluated()
    attached(known)
    assert due(known, [A]) == []
    assert list(attached(known).fits) == [A.flavor.id]
    assert due(known, [A, B]) == [["b"]]
    assert attached(known).blocked


def test_a_class_that_is_set_aside_is_tried_again_soon_and_then_rarely():
    known, tries = KnownFits(), []
    for now in range(0, 4000, 15):
        if due(known, [A], now):
            tries.append(now)
            known.set_aside(queues()[0].classes[0], "too slow", now)
    assert (tries, attached(known).blocked) == ([0, 15, 90, 3705], ("set_aside", "too slow"))
    due(known, [A], 8000)
    evaluate(known)
    assert not attached(known).blocked
