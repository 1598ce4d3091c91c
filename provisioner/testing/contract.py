"""The behaviour that the service relies on in a backend, as tests."""

import secrets
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from threading import Thread
from typing import Any

import pytest

from provisioner.backend import (
    EXIT_RECORD_PREFIX,
    Account,
    Backend,
    BackendError,
    Cause,
    Changed,
    DrainReason,
    Group,
    Launch,
    MadeFor,
    OtherImage,
    Pilot,
    Purpose,
    Refusal,
    Rejected,
    Shape,
    State,
)
from provisioner.testing.site import Site, make_backend, wait_for

IDLE_RECORD = EXIT_RECORD_PREFIX + '{"version": 1, "cause": "idle", "jobs_run": 3, "busy_seconds": 42.5}'
_CLOCK_SKEW = 60  # the most by which the site's clock may differ from this host's


def _in_order(*times: float | None) -> bool:
    return all(first and second and first <= second + _CLOCK_SKEW for first, second in pairwise(times))


class BackendContract:
    """Subclass it as `Test...`, and give the subclass or its module a fixture `site` that is a `Site`."""

    @pytest.fixture(autouse=True)
    def _use_site(self, site: Site) -> Iterator[None]:
        self._site = site
        self._backends: list[Backend[Any]] = []
        yield
        for backend in self._backends:
            backend.close()

    def backend(self, name: str = "site", service: str = "contract", **overrides: Any) -> Backend[Any]:
        """A backend that remembers nothing, as after a restart."""
        self._backends.append(make_backend({**self._site.settings(), **overrides}, name, service))
        return self._backends[-1]

    def example(self, backend: Backend[Any]) -> Launch:
        """A launch of a small shape of the backend's first flavor."""
        flavor = backend.observe().flavors[0]
        shape = flavor.shapes[0] if flavor.shapes else Shape(1, 256, 256, min(1, flavor.max.gpus))
        name = f"{backend.service}-{secrets.token_hex(6)}"
        pilot = Pilot(
            name, Group(backend.name, flavor.name, shape), Purpose.TRIAL, "0123abcd4567", "89efcdab"
        )
        return Launch(pilot, replace(self._site.program(), drain_path_env="PILOT_DRAIN_FILE"))

    def launched(self, backend: Backend[Any]) -> Pilot:
        launch = self.example(backend)
        backend.launch(launch)
        return self.seen(backend, launch.pilot.name)

    def seen(
        self, backend: Backend[Any], name: str, test: Callable[[Pilot], object] = lambda _: True
    ) -> Pilot:
        def find() -> Pilot | None:
            return next((p for p in backend.observe().pilots if p.name == name and test(p)), None)

        return wait_for(find, f"pilot {name} to be observed as expected", self._site.patience)

    def clear(self, backend: Backend[Any], name: str) -> None:
        """Remove a pilot as the service does: read again after `Changed`, and maintain in between."""

        def gone() -> bool:
            backend.maintain()
            found = [pilot for pilot in backend.observe().pilots if pilot.name == name]
            if found and not found[0].terminating:
                with suppress(Changed):
                    backend.remove(found[0])
            return not found and name not in self._site.pilots()

        wait_for(gone, f"pilot {name} to be gone", self._site.patience)

    def test_reading_changes_nothing_and_shows_no_secret(self, site: Site) -> None:
        backend = self.backend()
        launch = self.example(backend)
        observation = backend.observe()
        rendered, findings = backend.render(launch), list(backend.check([launch]))
        assert observation.pilots == ()
        assert {flavor.backend for flavor in observation.flavors} == {backend.name}
        assert launch.pilot.name in rendered
        assert findings
        assert [finding for finding in findings if finding.problem and not finding.warning] == []
        assert site.pilots() == []
        assert not site.token or site.token not in f"{rendered} {findings} {observation}"

    def test_a_restarted_backend_lists_the_pilot_as_it_was_launched(self) -> None:
        backend = self.backend()
        launch = self.example(backend)
        backend.launch(launch)
        found = self.seen(self.backend(), launch.pilot.name)
        for field in ("group", "purpose", "job_class", "revision", "gpu_models"):
            assert getattr(found, field) == getattr(launch.pilot, field)
        assert (found.state, found.started, found.ending) == (State.QUEUED, None, None)
        assert found.created > 0
        assert found.image in ("", launch.program.image)
        assert not found.drain
        assert not (found.inherited or found.terminating or found.stuck)
        # A flavor that has since left the settings must still count against the quota.
        assert self.seen(self.backend(flavors={}), launch.pilot.name).group == launch.pilot.group

    def test_a_pilot_gets_the_image_and_the_user_that_it_is_made_for(self, site: Site) -> None:
        backend = self.backend()
        launch = self.example(backend)
        name, program, image, user = launch.pilot.name, launch.program, "", ""
        if backend.settings.can_use_other_images:
            image = f"registry.example.org:5000/a_b/c--d:1.0@sha256:{'0' * 64}"
            program = replace(program, inside=OtherImage(image, "/.tree", ("/install", image)))
        if backend.settings.can_run_as_user:
            user = "Ann_O.Nym-3@example.org"
            program = replace(program, user=54321, account=Account("Ann_O.Nym-3", 54321, 54322, (54323,)))
        backend.launch(Launch(replace(launch.pilot, made_for=MadeFor(image, user)), program))
        found = self.seen(self.backend(), name)
        assert (found.made_for, found.pilot_image_failed) == ((image, user), False)
        assert found.image in ("", program.image)
        assert not image or site.images(name) == [program.image, image]
        assert not user or site.ids(name) == (54321, 54322, 54323)

        if image:  # a `base_image` is not part of what a pilot is made for
            base, inside = self.example(backend), OtherImage("example.org/base:1", "/.tree", ("/install",))
            backend.launch(replace(base, program=replace(base.program, inside=inside)))
            assert self.seen(backend, base.pilot.name).made_for == MadeFor()
            assert site.images(base.pilot.name) == [program.image, inside.image]

        if backend.settings.can_separate_users:  # it starts as root, also if it has an account
            root = self.example(backend)
            backend.launch(replace(root, program=replace(program, user=0, separate_users=True)))
            self.seen(backend, root.pilot.name)
            assert site.ids(root.pilot.name)[0] == 0
            assert site.token_mode(root.pilot.name) & 0o077 == 0

    def test_a_repeated_launch_makes_one_pilot(self, site: Site) -> None:
        backend = self.backend()
        launch = self.example(backend)
        backend.launch(launch)
        backend.launch(launch)
        self.backend().launch(launch)
        self.seen(backend, launch.pilot.name)
        assert site.pilots() == [launch.pilot.name]
        assert len(backend.observe().pilots) == 1

    def test_launches_may_run_at_once(self, site: Site) -> None:
        backend = self.backend()
        launches = [self.example(backend) for _ in range(5)]
        with ThreadPoolExecutor(backend.concurrency) as threads:
            list(threads.map(backend.launch, launches))
        names = sorted(self.seen(backend, launch.pilot.name).name for launch in launches)
        backend.maintain()
        assert sorted(site.pilots()) == names

    def test_a_refusal_is_typed_and_leaves_nothing(self, site: Site) -> None:
        backend = self.backend()
        launch = self.example(backend)
        with site.refusing() as kind, pytest.raises(Refusal) as refusal:
            backend.launch(launch)
        assert isinstance(refusal.value, kind)
        assert str(refusal.value)
        assert not site.token or site.token not in str(refusal.value)
        assert backend.observe().pilots == ()
        backend.maintain()
        assert site.pilots() == []

    def test_a_queued_pilot_can_be_removed_and_twice_is_no_error(self) -> None:
        backend = self.backend()
        pilot, other = self.launched(backend), self.launched(backend)
        self.clear(backend, pilot.name)
        backend.remove(pilot)
        assert [(p.name, p.state) for p in backend.observe().pilots] == [(other.name, State.QUEUED)]

    def test_a_pilot_that_started_since_it_was_seen_is_not_removed(self, site: Site) -> None:
        backend = self.backend()
        stale = self.launched(backend)
        assert stale.placed is None or not site.can_be_priced  # a pilot costs nothing while it waits
        site.start(stale.name)
        with pytest.raises(Changed):
            backend.remove(stale)
        backend.maintain()
        running = self.seen(self.backend(), stale.name, lambda pilot: pilot.started)
        assert (running.state, running.terminating, running.ending) == (State.STARTING, False, None)
        assert not site.can_be_priced or _in_order(running.created, running.placed, time.time())

        # Nor once it has ended: how it ended has not been read yet.
        site.finish(stale.name, IDLE_RECORD, 0)
        self.seen(backend, stale.name, lambda pilot: pilot.state is State.ENDED)
        with pytest.raises(Changed):
            backend.remove(stale)

    @pytest.mark.parametrize(
        ("last_line", "exit_code", "expected"),
        [(IDLE_RECORD, 0, (Cause.IDLE, 3, 42.5)), ("no such command", 127, (Cause.FAILED, None, 0))],
        ids=["with its record", "without"],
    )
    def test_an_ended_pilot_is_listed_until_it_is_removed(
        self, site: Site, last_line: str, exit_code: int, expected: tuple[object, ...]
    ) -> None:
        pilot = self.launched(self.backend())
        site.start(pilot.name)
        site.finish(pilot.name, last_line, exit_code)
        backend = self.backend()
        self.seen(backend, pilot.name, lambda pilot: pilot.state is State.ENDED)
        backend.maintain()
        ended = self.seen(self.backend(), pilot.name, lambda pilot: pilot.ending)
        assert ended.ending
        assert ended.ending.cause == expected[0]
        if site.passes_exit_record:
            assert (ended.ending.jobs_run, ended.ending.busy_seconds) == expected[1:]
        assert ended.group == pilot.group
        assert not site.can_be_priced or _in_order(ended.created, ended.placed, ended.ending.at, time.time())
        assert not site.token or site.token not in f"{ended} {backend.report(ended)}"
        self.clear(backend, pilot.name)

    def test_a_request_to_drain_reaches_the_pilot_or_the_backend_says_that_it_cannot(
        self, site: Site
    ) -> None:
        backend, reason = self.backend(), DrainReason.OPERATOR
        name, other = self.launched(backend).name, self.launched(backend).name
        site.start(name)
        running = self.seen(backend, name, lambda pilot: pilot.started)
        # This decides whether `drain = true` is accepted in the settings.
        can_drain = backend.settings.can_drain and type(backend).drain is not Backend.drain
        assert (not backend.observe().cannot_drain) == running.drainable == can_drain
        if not can_drain:
            with pytest.raises(Rejected):
                backend.drain(running, reason)
            return
        assert site.drain_file(name) == ""
        backend.drain(running, reason)
        backend.drain(running, reason)
        wait_for(lambda: site.drain_file(name).strip() == reason, "the pilot to see it", site.patience)
        for each in (backend, self.backend()):
            asked = self.seen(each, name, lambda pilot: pilot.drain == reason)
            assert (asked.state, asked.terminating) == (State.STARTING, False)
            assert not self.seen(each, other).drain

        with suppress(Changed):  # a queued pilot may have to be asked again later
            backend.drain(self.seen(backend, other), reason)
            self.seen(self.backend(), other, lambda pilot: pilot.drain == reason)

        site.finish(name, IDLE_RECORD.replace("idle", "drained"), 0)
        ended = self.seen(backend, name, lambda pilot: pilot.ending)
        assert ended.ending
        assert ended.ending.cause is Cause.DRAINED or not site.passes_exit_record
        backend.drain(ended, reason)
        backend.drain(running, reason)
        self.clear(backend, name)
        backend.drain(running, reason)
        assert site.pilots() == [other]

    def test_an_evicted_pilot_ends_or_the_backend_says_that_it_cannot(self, site: Site) -> None:
        backend = self.backend()
        stale, queued, other = (self.launched(backend) for _ in range(3))
        site.start(stale.name)  # unlike `remove`, it also ends a pilot that has started since it was seen
        if type(backend).evict is Backend.evict:
            with pytest.raises(Rejected):
                backend.evict(stale)
            return

        def live() -> list[str]:
            return [each.name for each in backend.observe().pilots if not (each.ending or each.terminating)]

        backend.evict(stale)
        backend.evict(queued)
        wait_for(lambda: live() == [other.name], "only the evicted pilots to end", site.patience)
        self.clear(backend, queued.name)
        backend.evict(queued)
        backend.evict(stale)
        assert live() == [other.name]

    def test_other_owners_pilots_are_neither_listed_nor_touched(self, site: Site) -> None:
        # Their names begin as ours do, which catches a test of the prefix.
        others = [self.backend(service="contract-2"), self.backend(name="site-2")]
        theirs = [self.launched(other).name for other in others]
        backend = self.backend()
        ours = self.launched(backend)
        assert [pilot.name for pilot in backend.observe().pilots] == [ours.name]
        self.clear(backend, ours.name)
        assert sorted(site.pilots()) == sorted(theirs)
        for other, name in zip(others, theirs, strict=True):
            assert [(p.name, p.state, p.terminating) for p in other.observe().pilots] == [
                (name, State.QUEUED, False)
            ]

    def test_calls_to_a_silent_site_give_up_and_are_never_taken_for_success(self, site: Site) -> None:
        working = self.backend()
        pilot, launch = self.launched(working), self.example(working)
        outcomes: dict[str, object] = {}

        def attempt(name: str, call: Callable[[], object]) -> None:
            try:
                outcomes[name] = call()
            except Exception as error:
                outcomes[name] = error

        with site.hanging() as overrides:
            backend = self.backend(**{**overrides, "timeout": "500ms"})
            calls: dict[str, Callable[[], object]] = {
                "observe": backend.observe,
                "launch": lambda: backend.launch(launch),
                "remove": lambda: backend.remove(pilot),
                "drain": lambda: backend.drain(pilot, DrainReason.OPERATOR),
                "evict": lambda: backend.evict(pilot),
                "check": lambda: any(finding.problem for finding in backend.check([launch])),
            }
            for item in calls.items():
                Thread(target=attempt, args=item, daemon=True).start()
            wait_for(lambda: len(outcomes) == len(calls), "every call to give up", site.patience)
        assert outcomes.pop("check") is True
        assert {name: got for name, got in outcomes.items() if not isinstance(got, BackendError)} == {}
