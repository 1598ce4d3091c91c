"""Pilots as pods, or as Jobs of one pod each, in one namespace."""

import json
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, TypeVar

import yaml

from provisioner.backend import (
    Backend,
    BackendError,
    BackendSettings,
    CancelToken,
    Ceiling,
    Changed,
    Deadline,
    Finding,
    Flavor,
    Launch,
    Lease,
    Observation,
    Pilot,
    PilotReport,
    Rejected,
)
from provisioner_kubernetes import checks, discovery, events, identity, inherited, manifests, quotas
from provisioner_kubernetes.api import Api, ApiError, Json
from provisioner_kubernetes.autoscalers import Karpenter
from provisioner_kubernetes.credentials import Credentials, FileCredentials
from provisioner_kubernetes.draining import Cordons, PatchRight
from provisioner_kubernetes.inventory import Inventory
from provisioner_kubernetes.lease import KubernetesLease
from provisioner_kubernetes.pod_flavors import PodFlavor, make_pod_flavor
from provisioner_kubernetes.refusals import refusal
from provisioner_kubernetes.settings import ClusterSettings, KubernetesFlavor, KubernetesSettings
from provisioner_kubernetes.states import OVERDUE, Handle, Ref, with_limits, without_tokens

DISCOVER_EVERY = 60
S = TypeVar("S", bound=ClusterSettings[Any])


@dataclass(frozen=True)
class Capacity:
    """What a cluster can start now."""

    pod_flavors: Sequence[PodFlavor]
    ceilings: Sequence[Ceiling] = ()
    warnings: Sequence[str] = ()


class ClusterBackend(Backend[S]):
    """A subclass must define `credentials`, and may extend `capacity` and `template`."""

    def __init__(self, name: str, settings: S, service: str) -> None:
        super().__init__(name, settings, service)
        self.api = Api(self.credentials(), settings.namespace, settings.timeout)
        jobs, virtual = settings.workload == "job", settings.virtual_kubelet is not None
        self._resource = "jobs" if jobs else "pods"
        self._inventory = Inventory(self.api, identity.selector(service), needs_jobs=jobs, virtual=virtual)
        self._legacy = settings.inherit and inherited.legacy_cache(self.api, settings.inherit.app_name)
        self._startup_events = events.StartupEvents(self.api, settings.start_timeout)
        self._eviction_events = events.EvictionEvents(self.api)
        self._patch_right, self._cordons = PatchRight(self.api), Cordons(self.api)
        self._karpenter = Karpenter(self.api)
        self._pod_flavors: dict[str, PodFlavor] = {}
        self._discovered: tuple[float, Capacity] | None = None
        self._reads = CancelToken()  # of the reads that began since the last `close`

    def credentials(self) -> Credentials:
        """Called by the constructor, so it does no I/O."""
        raise NotImplementedError

    @cached_property
    def configured_flavors(self) -> list[PodFlavor]:
        pod_flavors = []
        for flavor in super().flavors():
            table = self.settings.flavors.get(flavor.name) or KubernetesFlavor()
            resource = table.gpu[0].resource if table.gpu else ""
            pod_flavors.append(make_pod_flavor(flavor, self.settings.pod_settings(table), resource))
        return pod_flavors

    def flavors(self) -> tuple[Flavor, ...]:
        return tuple(pod_flavor.flavor for pod_flavor in self.configured_flavors)

    def capacity(self, pilots: Sequence[Pilot]) -> Capacity:
        """Called by each `observe`, under its deadline."""
        if not self.settings.discover:
            return Capacity(self.configured_flavors)
        if not self._discovered or time.monotonic() - self._discovered[0] > DISCOVER_EVERY:
            self._discovered = time.monotonic(), self._discover()
        return self._discovered[1]

    def _discover(self) -> Capacity:
        try:
            nodes, _ = self.api.list_all("/api/v1/nodes", discovery.Node.read)
        except ApiError as error:
            if error.status != 403:
                raise
            warning = "this account may not list nodes, so only the settings' flavors are used"
            return Capacity(self.configured_flavors, warnings=[f"{warning}; see deploy/rbac-cluster.yaml"])
        pod = self.settings.pod_settings(KubernetesFlavor())
        pod_flavors, warnings = discovery.discover(
            self.name, pod, self.configured_flavors, self.settings.flavors, nodes
        )
        return Capacity(pod_flavors, warnings=warnings)

    @contextmanager
    def _until_closed(self) -> Iterator[None]:
        """The deadline for a call that may start a watch. `close` ends it."""
        token = self._reads
        try:
            with Deadline(self.settings.timeout, token):
                yield
        except BackendError:
            if token.cancelled:
                raise BackendError("the backend was closed") from None
            raise

    def observe(self) -> Observation:
        with self._until_closed():
            # This request also checks that the server still answers, which a quiet watch does not show.
            try:
                limits, _ = self.api.list_all(self.api.path("resourcequotas"), dict)
            except ApiError as error:
                if error.status != 403:
                    raise
                limits = []
            pilots = self._startup_events.explain(self.api.skew.corrected(self._inventory.read()))
            if virtual := self.settings.virtual_kubelet:
                pilots = [with_limits(pilot, virtual.queue_timeout, time.time()) for pilot in pilots]
            found = self._cordons.mark(self._eviction_events.explain(pilots))
            pilots = [pilot for pilot in found if pilot.group.backend == self.name]
            others = [pilot for pilot in found if pilot.group.backend != self.name and self._same_site(pilot)]
            capacity = self.capacity(pilots)
            self._pod_flavors = {pod_flavor.flavor.name: pod_flavor for pod_flavor in capacity.pod_flavors}
            flavors = tuple(pod_flavor.flavor for pod_flavor in capacity.pod_flavors)
            if self._legacy:
                pilots += inherited.in_our_flavors(
                    self.api.skew.corrected(self._legacy.read()), self.name, flavors
                )
            cannot_drain = virtual.cannot_drain if virtual else self._patch_right.problem()
        # The service counts a renamed backend's pilots as ours, so the ceilings must allow for them.
        counted = pilots + [pilot for pilot in others if pilot.group.backend not in self.other_backends]
        ceilings = (*capacity.ceilings, *quotas.ceilings(limits, self._pod_flavors, counted))
        overdue = (
            f"pilot {pilot.name}: {OVERDUE}; if the job is gone, free its quota with `drain --now`"
            for pilot in counted
            if pilot.detail == OVERDUE
        )
        warnings = (*capacity.warnings, *self.api.skew.warnings(), *self._karpenter.warnings(), *overdue)
        return Observation(flavors, tuple(pilots), ceilings, warnings, tuple(others), cannot_drain)

    def _same_site(self, pilot: Pilot) -> bool:
        """Pods behind a virtual kubelet run elsewhere, and their states mean something else."""
        virtual = self.settings.virtual_kubelet is not None
        return isinstance(pilot.handle, Handle) and pilot.handle.virtual in (None, virtual)

    def template(self, launch: Launch) -> Json:
        """The metadata and the spec of the launch's pod."""
        name = launch.pilot.group.flavor
        configured = (pod_flavor for pod_flavor in self.configured_flavors if pod_flavor.flavor.name == name)
        if not (pod_flavor := self._pod_flavors.get(name) or next(configured, None)):
            raise Rejected(f"backend {self.name} has no flavor {name} now")
        if launch.avoid_nodes and self._may_need_karpenter(pod_flavor):
            launch = self._karpenter.without_exclusions(launch)
        return manifests.template(launch, pod_flavor, self.settings, self.service)

    def _may_need_karpenter(self, pod_flavor: PodFlavor) -> bool:
        with Deadline(self.settings.timeout):
            return self._karpenter.is_installed()

    def _manifest(self, name: str, template: Json) -> Json:
        return (manifests.job_manifest if self._resource == "jobs" else manifests.pod_manifest)(
            name, template
        )

    def render(self, launch: Launch) -> str:
        manifest = self._manifest(launch.pilot.name, self.template(launch))
        if self.settings.namespace:
            manifest["metadata"]["namespace"] = self.settings.namespace
        # Copied through JSON, so that shared parts do not become YAML anchors.
        return yaml.safe_dump(json.loads(json.dumps(manifest)), sort_keys=False, allow_unicode=True)

    def launch(self, launch: Launch) -> None:
        with Deadline(self.settings.timeout):
            name, template = launch.pilot.name, self.template(launch)
            try:
                if self._resource == "jobs":  # a Job is accepted even when its pod will be refused
                    self._create("pods", manifests.pod_manifest(name, template), dryRun="All")
                made = self._create(self._resource, self._manifest(name, template))
            except ApiError as error:
                made = self._find_earlier_launch(launch, error)
        self._inventory.caches[self._resource].note(made)

    def _create(self, resource: str, manifest: Json, **query: str) -> Json:
        return self.api.call("POST", self.api.path(resource), manifest, fieldValidation="Strict", **query)

    def _find_earlier_launch(self, launch: Launch, error: ApiError) -> Json:
        """A full quota also refuses the retry of a create that worked. So check whether the pod exists."""
        if error.retryable or error.status == 0:
            raise error if error.may_have_worked or error.status == 0 else refusal(error)
        try:
            found = self.api.find(self.api.path(self._resource, launch.pilot.name))
        except ApiError as second:
            certain = (
                second.status in (401, 403) and not error.may_have_worked and error.reason != "AlreadyExists"
            )
            raise refusal(error) if certain else error from None
        ours = identity.metadata(launch, self.service)["labels"]
        if found and ours.items() <= found["metadata"].get("labels", {}).items():
            return found
        raise refusal(error)

    def remove(self, pilot: Pilot) -> None:
        if pilot.inherited or (pilot.started and not pilot.ending):
            raise Changed(f"pilot {pilot.name} is running, or is another provisioner's")
        handle = pilot.handle
        with Deadline(self.settings.timeout):
            if not isinstance(handle, Handle):
                with self._until_closed():
                    current = self._inventory.find(pilot.name)
                if current:
                    self.remove(current)
                return
            # An ended pilot cannot start again. An unstarted one must be unchanged since it was seen.
            exact = not pilot.ending
            if handle.pod:
                self._delete("pods", handle.pod, exact=exact)
            self._inventory.forget(pilot.name)
            if handle.job:
                self._delete_job(handle.job, handle.pod, exact=exact)

    def _delete_job(self, job: Ref, deleted_pod: Ref | None, *, exact: bool) -> None:
        """What else the Job owns goes with it, unless that may be a live pod.

        Kueue's Workload is such an object. As an orphan, it would hold its quota.
        """
        with self._until_closed():
            if deleted_pod:
                alone = not self._inventory.has_other_pod(job, deleted_pod)
                self._delete("jobs", job, exact=False, with_pod=alone)
            elif at_rest := self._inventory.job_at_rest(job):
                if exact and (now := self._inventory.find(job.name)) and (now.started or now.ending):
                    raise Changed(f"pilot {job.name} has started or ended since it was seen")
                self._delete("jobs", at_rest, exact=True, with_pod=True)
            else:
                self._delete("jobs", job, exact=exact)

    def drain(self, pilot: Pilot, reason: str) -> None:
        if virtual := self.settings.virtual_kubelet:
            raise Rejected(virtual.cannot_drain)
        with self._until_closed():
            handle = self._live_handle(pilot)
            if handle.pod:
                self._annotate(handle.pod, reason)
            elif handle.job:  # a Job's pod template cannot be changed
                raise Changed(f"the Job of pilot {pilot.name} has made no pod yet; try again")

    def _annotate(self, pod: Ref, reason: str) -> None:
        # A UID cannot be changed, so the server refuses this patch for another pod of the same name.
        patch = {"metadata": {"uid": pod.uid, "annotations": {identity.DRAIN: reason}}}
        try:
            self._inventory.caches["pods"].note(
                self.api.call("PATCH", self.api.path("pods", pod.name), patch)
            )
        except ApiError as error:
            if error.status == 403:
                self._patch_right.doubt()
                raise Rejected(self._patch_right.problem() or str(error)) from None
            if error.status != 404 and not (error.status == 422 and "metadata.uid" in str(error)):
                raise

    def evict(self, pilot: Pilot) -> None:
        with self._until_closed(), suppress(Changed):  # another object has the name now
            handle = self._live_handle(pilot)
            if handle.pod:  # its Job makes no second one
                self._delete("pods", handle.pod, exact=False)
            elif handle.job:
                self._delete("jobs", handle.job, exact=False, with_pod=True)

    def _live_handle(self, pilot: Pilot) -> Handle:
        """It names nothing if the pilot has ended or is gone."""
        if pilot.inherited:
            raise Rejected(f"pilot {pilot.name} is another provisioner's")
        has_pod = isinstance(pilot.handle, Handle) and pilot.handle.pod
        found = pilot if has_pod or pilot.ending else self._inventory.find(pilot.name)
        if found and not found.ending and isinstance(found.handle, Handle):
            return found.handle
        return Handle(None, None)

    def _delete(self, resource: str, ref: Ref, *, exact: bool, with_pod: bool = False) -> None:
        options: Json = {
            "preconditions": {"uid": ref.uid} | ({"resourceVersion": ref.version} if exact else {})
        }
        if resource == "jobs":  # the Job may have just made a pod. As an orphan, it stays and is counted
            options["propagationPolicy"] = "Background" if with_pod else "Orphan"
        try:
            reply = self.api.call("DELETE", self.api.path(resource, ref.name), options)
        except ApiError as error:
            if error.status == 409:
                raise Changed(f"{ref.name} has changed since it was seen") from None
            if error.status != 404:
                raise
        else:
            if "deletionTimestamp" in reply.get("metadata", {}):
                self._inventory.caches[resource].note(reply)

    def check(self, launches: Sequence[Launch]) -> Iterable[Finding]:
        pods = {
            launch.pilot.group.flavor: manifests.pod_manifest(launch.pilot.name, self.template(launch))
            for launch in launches
        }
        return list(checks.findings(self.api, self.settings, pods))

    def report(self, pilot: Pilot) -> PilotReport:
        pod = pilot.handle.pod.name if isinstance(pilot.handle, Handle) and pilot.handle.pod else pilot.name
        installing = isinstance(pilot.handle, Handle) and pilot.handle.installing
        container = identity.INSTALLER if installing else identity.CONTAINER
        with Deadline(self.settings.timeout):
            try:
                history = events.history(self.api, [pilot.name, pod])
            except ApiError as error:
                history = (f"the events cannot be read: {error}",)
            try:
                query = {"container": container, "tailLines": 100, "limitBytes": 65536}
                log = self.api.fetch("GET", self.api.path("pods", pod, "log"), None, **query).decode(
                    errors="replace"
                )
            except ApiError as error:
                log = f"the log cannot be read: {error}"
        return PilotReport(history, without_tokens(log))

    def pilot_token(self) -> str | None:
        with suppress(BackendError):
            if secret := self.api.find(self.api.path("secrets", self.settings.token_secret)):
                return checks.secret_text(secret, self.settings.token_secret_key) or None
        return None

    def lease(self, holder: str, duration: float) -> Lease:
        return KubernetesLease(self.api, self.service, holder, duration)

    def close(self) -> None:
        """Reads that are under way fail. A later `observe` works, and lists everything again."""
        reads, self._reads = self._reads, CancelToken()
        reads.cancel()
        self._inventory.close()
        if self._legacy:
            self._legacy.close()
        self.api.close()


class KubernetesBackend(ClusterBackend[KubernetesSettings]):
    settings_model: ClassVar[type[BackendSettings[Any]]] = KubernetesSettings

    def credentials(self) -> Credentials:
        return FileCredentials(self.settings.kubeconfig, self.settings.context, self.settings.timeout)
