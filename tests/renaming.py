"""A test for each backend that lists pilots by service. Use it beside `BackendContract`."""

from contextlib import suppress
from dataclasses import replace

from provisioner.backend import Changed, State
from provisioner.testing import wait_for


class RenamedBackend:
    def test_a_renamed_backend_lists_reports_and_removes_the_old_pilots(self, site):
        old = self.backend(name="old")
        queued, ended = self.launched(old), self.launched(old)
        foreign = self.launched(self.backend(name="old", service="contract-2"))
        site.start(ended.name)
        site.finish(ended.name, "the last line", 3)
        renamed = self.backend(name="new")
        own = self.launched(renamed)
        renamed.maintain()

        def others():
            return {pilot.name: pilot for pilot in renamed.observe().others}

        def adopted(pilot):
            return replace(pilot, group=pilot.group._replace(backend="new"))

        def removed():
            for pilot in others().values():
                with suppress(Changed):
                    renamed.remove(adopted(pilot))
            return not others() and sorted(site.pilots()) == sorted([own.name, foreign.name])

        expected = {queued.name: (queued.group, State.QUEUED), ended.name: (ended.group, State.ENDED)}
        wait_for(lambda: {n: (p.group, p.state) for n, p in others().items()} == expected, "the old pilots")
        assert [pilot.name for pilot in renamed.observe().pilots] == [own.name]
        seen_by_old = self.seen(old, ended.name, lambda pilot: pilot.ending)
        assert others()[ended.name].ending == seen_by_old.ending
        assert renamed.report(adopted(others()[ended.name])).log == old.report(seen_by_old).log
        wait_for(removed, "the old pilots to be removed")
