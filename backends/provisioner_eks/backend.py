"""Pilots as pods on EKS. It reads AWS and changes nothing there: the cluster's autoscaler adds the nodes."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, ClassVar

from provisioner.backend import BackendError, BackendSettings, Finding, Flavor, Launch, Pilot, Rejected
from provisioner_eks import checks, empty_groups
from provisioner_eks.aws import Aws
from provisioner_eks.cached import Cached, Entry
from provisioner_eks.ceilings import ceilings
from provisioner_eks.credentials import EksCredentials
from provisioner_eks.flavors import placements
from provisioner_eks.fleet import GROUP_LABEL, FleetReader
from provisioner_eks.settings import EksSettings
from provisioner_kubernetes import manifests
from provisioner_kubernetes.api import Json
from provisioner_kubernetes.backend import Capacity, ClusterBackend
from provisioner_kubernetes.credentials import Credentials
from provisioner_kubernetes.pod_flavors import PodFlavor, requirements

FLEET_FRESH_FOR, FLEET_USABLE_FOR = 60, 900


class EksBackend(ClusterBackend[EksSettings]):
    settings_model: ClassVar[type[BackendSettings[Any]]] = EksSettings

    def __init__(self, name: str, settings: EksSettings, service: str) -> None:
        self._aws = Aws(settings)
        super().__init__(name, settings, service)
        reader = FleetReader(self._aws, settings)
        self._fleet = Cached(
            "the node groups",
            lambda: Entry(reader.read(), FLEET_FRESH_FOR, FLEET_USABLE_FOR),
            settings.timeout,
        )

    def credentials(self) -> Credentials:
        return EksCredentials(self._aws, self.settings)

    def flavors(self) -> tuple[Flavor, ...]:
        """Empty if the flavors depend on data from AWS."""
        by_type = any(table.instance_types for table in self.settings.flavors.values())
        return () if by_type or self.settings.uses_node_groups else super().flavors()

    def capacity(self, pilots: Sequence[Pilot]) -> Capacity:
        fleet = self._fleet.get()
        found, left_out = placements(self.name, self.settings, fleet)
        pod_flavors = [each.pod_flavor for each in found]
        warnings = [*fleet.warnings, *(f"flavor {name} is left out: {why}" for name, why in left_out.items())]
        named = {*self.settings.flavors, *(flavor.name for flavor in self.flavors())}
        plain = named - {*left_out, *(o.flavor.name for o in pod_flavors)}
        for pod_flavor in self.configured_flavors:
            if pod_flavor.flavor.name in plain:
                flavor = replace(pod_flavor.flavor, rank=len(found), note="from the settings alone")
                pod_flavors.append(replace(pod_flavor, flavor=flavor))
                if self.settings.uses_node_groups and not requirements(pod_flavor.pod):
                    warnings.append(
                        f"flavor {flavor.name} has no node group, so its pods may run on any node;"
                        " set `node_group`, `instance_types` or `node_selector`"
                    )
        used = (each.group for each in found if each.group)
        warnings += (f"node group {group.name} reports {issue}" for group in used for issue in group.health)
        if not (pod_flavors or left_out):
            warnings.append(
                "no managed node group has GPUs; set `node_groups`, or a flavor's `instance_types`"
            )
        if self._fleet.error:
            warnings.append(f"the node groups are as they were last read, because {self._fleet.error}")
        return Capacity(
            pod_flavors, ceilings(found, fleet.free_addresses, self.settings), list(dict.fromkeys(warnings))
        )

    def _has_flavor(self, launch: Launch) -> bool:
        if not self._pod_flavors:  # not observed yet, and the settings alone do not say where a pod belongs
            self._pod_flavors = {
                pod_flavor.flavor.name: pod_flavor for pod_flavor in self.capacity(()).pod_flavors
            }
        return launch.pilot.group.flavor in self._pod_flavors

    def template(self, launch: Launch) -> Json:
        if not self._has_flavor(launch):
            raise Rejected(f"backend {self.name} has no flavor {launch.pilot.group.flavor} now; run `check`")
        made = super().template(launch)
        if self.settings.prefer and self._by_karpenter(launch.pilot.group.flavor):
            kind = {"key": "karpenter.sh/capacity-type", "operator": "In", "values": [self.settings.prefer]}
            affinity = made["spec"]["affinity"]["nodeAffinity"]
            key = "preferredDuringSchedulingIgnoredDuringExecution"
            affinity[key] = _preferring(kind, affinity.get(key, []))
        return made

    def _may_need_karpenter(self, pod_flavor: PodFlavor) -> bool:
        if GROUP_LABEL in pod_flavor.pod.node_selector:  # it adds no node to a managed group
            return False
        return self._by_karpenter(pod_flavor.flavor.name) or super()._may_need_karpenter(pod_flavor)

    def _by_karpenter(self, flavor: str) -> bool:
        table = self.settings.flavors.get(flavor)
        return bool(table and table.instance_types)

    def check(self, launches: Sequence[Launch]) -> Iterable[Finding]:
        try:
            found, left_out = placements(self.name, self.settings, self._fleet.get())
        except BackendError as error:
            return [Finding("AWS", str(error), checks.AWS_REMEDY)]
        launches = list(filter(self._has_flavor, launches))
        findings = [checks.with_eks_remedy(each, self.settings) for each in super().check(launches)]
        for name, why in left_out.items():
            if name in self.settings.flavors or name in (self.settings.node_groups or ()):
                findings.append(Finding(f"flavor {name}", why, "correct the settings or the node group"))
        for placement in found:
            if group := placement.group:
                findings += [checks.node_role(group), *empty_groups.findings(placement.pod_flavor, group)]
        return list(dict.fromkeys([*findings, *self._check_pods(launches)]))

    def _check_pods(self, launches: Sequence[Launch]) -> Iterator[Finding]:
        with suppress(BackendError):  # the Kubernetes checks have said why
            for launch in launches:
                pod = manifests.pod_manifest(launch.pilot.name, self.template(launch))
                spec = self.api.call("POST", self.api.path("pods"), pod, dryRun="All")["spec"]
                flavor = launch.pilot.group.flavor
                yield from checks.admitted_pod(flavor, spec, karpenter=self._by_karpenter(flavor))


def _preferring(rule: Json, terms: list[Json]) -> list[Json]:
    """Karpenter heeds only the heaviest term, and only its labels. So that one must have the rule too."""
    found = [{"weight": 50, "preference": {"matchExpressions": [rule]}}]
    for term in terms:
        if term["preference"].keys() == {"matchFields"}:  # it keeps the pod off some nodes
            both = term["preference"] | {"matchExpressions": [rule]}
            found += [term | {"weight": 99}, {"weight": 100, "preference": both}]
        else:
            found.append(term)
    return found
