"""The contract fails a backend that claims an ability and lacks it."""

from dataclasses import replace

import pytest

from provisioner.backend import Backend, BackendSettings, FlavorSettings
from provisioner.testing import BackendContract, FakeBackend, FakeSite


class AbleSettings(BackendSettings[FlavorSettings]):
    can_use_other_images = can_run_as_user = can_separate_users = property(lambda _: True)


class AbleSite(FakeSite):
    patience, can_be_priced = 0.05, True

    def __init__(self):
        super().__init__()
        self.programs = {}

    def create(self, launch, service):
        super().create(launch, service)
        self.programs[launch.pilot.name] = launch.program

    def images(self, name):
        program = self.programs[name]
        return [program.image, program.inside.image] if program.inside else [program.image]

    def ids(self, name):
        program = self.programs[name]
        account = None if program.separate_users else program.account
        return (account.uid, account.gid, *account.groups) if account else (program.user,)

    def token_mode(self, name):
        return 0o400 if self.programs[name].separate_users else 0o444


def launching(change):
    def launch(self, launch):
        FakeBackend.launch(self, replace(launch, program=replace(launch.program, **change(launch))))

    return {"launch": launch}


def observing(change):
    def observe(self):
        found = FakeBackend.observe(self)
        return replace(found, pilots=tuple(replace(pilot, **change(pilot)) for pilot in found.pilots))

    return {"observe": observe}


MADE_FOR = BackendContract.test_a_pilot_gets_the_image_and_the_user_that_it_is_made_for, ()
DRAIN = BackendContract.test_a_request_to_drain_reaches_the_pilot_or_the_backend_says_that_it_cannot, ()
STARTED = BackendContract.test_a_pilot_that_started_since_it_was_seen_is_not_removed, ()
ENDED = BackendContract.test_an_ended_pilot_is_listed_until_it_is_removed, ("", 1, ("failed", None, 0))
FAULTS = {
    "ignores a job's image": (MADE_FOR, launching(lambda _: {"inside": None})),
    "ignores base_image": (
        MADE_FOR,
        launching(lambda it: {} if it.pilot.made_for.image else {"inside": None}),
    ),
    "ignores the account": (MADE_FOR, launching(lambda _: {"account": None})),
    "ignores separate_users": (MADE_FOR, launching(lambda _: {"separate_users": False, "user": 0})),
    "forgets whom a pilot is for": (MADE_FOR, observing(lambda _: {"made_for": ("", "")})),
    "drops a request to drain": (DRAIN, {"drain": lambda *_: None}),
    "has no `drain`, and does not say so": (DRAIN, {"drain": Backend.drain}),
    "starts no drainable pilot": (DRAIN, observing(lambda _: {"drainable": False})),
    "charges for the wait": (STARTED, observing(lambda pilot: {"placed": pilot.created})),
    "gives no time of day": (STARTED, observing(lambda pilot: {"placed": pilot.placed and 1.0})),
    "forgets an ended pilot's start": (ENDED, observing(lambda it: {"placed": None} if it.ending else {})),
}


def run(test, methods, site):
    kind = type("Changed", (FakeBackend,), methods)
    contract = BackendContract()
    contract._site = site
    contract.backend = lambda: kind("site", AbleSettings(type="fake"), "contract", site)
    function, arguments = test
    function(contract, site, *arguments)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_backend_fails_what_a_sound_one_passes(fault):
    test, methods = FAULTS[fault]
    run(test, {}, AbleSite())
    with pytest.raises(AssertionError):
        run(test, methods, AbleSite())


def test_a_request_that_is_stored_must_also_reach_the_pilot():
    site = AbleSite()
    site.drain_file = lambda _: ""
    with pytest.raises(AssertionError, match="the pilot to see it"):
        run(DRAIN, {}, site)


def test_a_site_that_cannot_show_an_ability_is_told_what_it_lacks():
    with pytest.raises(NotImplementedError, match="give its Site a method `images`"):
        run(MADE_FOR, {}, FakeSite())
