"""What matchmaking needs to know about the flavors, and what must be read from the pool for it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from provisioner.config.settings import Settings
from provisioner.model import Flavor, FlavorId, SlotAd, SlotTemplate
from provisioner.pilot import slot_template
from provisioner.pool import ads
from provisioner.pool.fitting import FlavorDescription
from provisioner.pool.schedd import JobQuery
from provisioner.state import Evidence
from provisioner.state.slot_ads import MAX_ADS


class _Templates(NamedTuple):
    ordinary: SlotTemplate
    in_job_image: SlotTemplate | None


class FlavorAds:
    """For one version of the settings."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._templates: dict[FlavorId, tuple[Flavor, _Templates]] = {}
        self._last_queries: tuple[object, tuple[JobQuery, frozenset[str]]] | None = None  # with their input

    def _template(self, flavor: Flavor) -> _Templates:
        if flavor.id not in self._templates or self._templates[flavor.id][0] != flavor:
            settings, in_job_image = self._settings, None
            if settings.policy(flavor.id).pilot.job_images:
                in_job_image = slot_template(settings, flavor, in_job_image=True)
            self._templates[flavor.id] = (flavor, _Templates(slot_template(settings, flavor), in_job_image))
        return self._templates[flavor.id][1]

    def queries(self, flavors: Iterable[Flavor], evidence: Evidence) -> tuple[JobQuery, frozenset[str]]:
        """The query for jobs, and the slot attributes to read, so that a pilot's side can be evaluated."""
        seen = [(flavor, evidence.slot_ads.of(flavor.id)) for flavor in flavors]
        if not self._last_queries or self._last_queries[0] != seen:
            self._last_queries = seen, self._queries(seen)
        return self._last_queries[1]

    def _queries(self, seen: Iterable[tuple[Flavor, Iterable[SlotAd]]]) -> tuple[JobQuery, frozenset[str]]:
        of_jobs: set[str] = set()
        of_slots: set[str] = set()
        waits = set()
        for flavor, slot_ads in seen:
            policy = self._settings.policy(flavor.id)
            waits.add(policy.min_job_wait)
            of_jobs |= {name for _, name in ads.references(policy.job_filter)}
            of_jobs |= {"WantDocker", "WantContainer"} if policy.pilot.job_images else set()
            templates = filter(None, self._template(flavor))
            predicted = [each for template in templates for each in _outside_references(template.attributes)]
            of_slots |= {name.lower() for scope, name in predicted if scope != "target"}
            real = (_outside_references(ad.attributes) for ad in slot_ads)
            for references in (predicted, *real):
                of_jobs |= {name for scope, name in references if scope == "target" or not scope}
        query = JobQuery(self._settings.pool.job_filter, frozenset(of_jobs), tuple(sorted(waits - {0})))
        return query, frozenset(of_slots)

    def descriptions(self, flavors: Iterable[Flavor], evidence: Evidence) -> list[FlavorDescription]:
        outdated: dict[FlavorId, dict[str, SlotAd]] = defaultdict(dict)
        pilots = evidence.pilots
        for active in (
            pilots.active.values() if sum(map(len, pilots.current.values())) < len(pilots.active) else ()
        ):
            if active.slot and not pilots.is_current(active.pilot):
                outdated[active.pilot.group.flavor_id][active.slot.ad.id] = active.slot.ad
        descriptions = []
        for flavor in flavors:
            policy = self._settings.policy(flavor.id)
            descriptions.append(
                FlavorDescription(
                    flavor,
                    self._template(flavor).ordinary,
                    policy.job_filter,
                    policy.pilot.lifetime,
                    policy.pilot.retirement,
                    evidence.slot_ads.of(flavor.id),
                    tuple(outdated[flavor.id].values())[:MAX_ADS],
                    tuple(policy.pilot.job_images),
                    self._template(flavor).in_job_image,
                    policy.flavor.as_user,
                )
            )
        return descriptions


def _outside_references(attributes: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """The scope and name of each attribute that a slot ad reads and does not define."""
    defined = {name.lower() for name in attributes}
    for text in attributes.values():
        for scope, name in ads.references(text):
            if scope == "target" or name.lower() not in defined:
                yield scope, name
