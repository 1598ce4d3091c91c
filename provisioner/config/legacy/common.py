"""The state of one import, and the tables that do not depend on the backend."""

import re
from dataclasses import dataclass, field

from provisioner.config.legacy.ini import DEFAULT, Ini
from provisioner.config.legacy.output import Output
from provisioner.expressions import all_of, literal, one_line

FILL_IN = "fill-in.invalid"  # a placeholder that loads, and is no real host


@dataclass(frozen=True)
class Options:
    """What the INI file does not say: the legacy provisioner's environment, and the kind of image."""

    collectors: str = ""
    namespace: str = ""
    cvmfs_mounts: str = ""
    query_insecure: bool = False
    profile: str | None = None


@dataclass
class Conversion:
    ini: Ini
    options: Options
    out: Output = field(default_factory=Output)
    notes: list[str] = field(default_factory=list)
    undecided: list[str] = field(default_factory=list)  # errors whose placeholder does not load

    @property
    def lancium(self) -> bool:
        return self.ini.backend == "lancium"

    @property
    def app_name(self) -> str:
        return self.ini.text("app_name") or ("lancium-wn" if self.lancium else "osg-wn")

    @property
    def namespace(self) -> str:
        in_file = self.ini.text("namespace") or self.ini.text("namespace", "htcondor") or ""
        return self.options.namespace.strip() or in_file

    @property
    def collectors(self) -> list[str]:
        in_file = self.ini.text("condor_host") or self.ini.text("condor_host", "htcondor") or ""
        return words(self.options.collectors or in_file)

    @property
    def cvmfs_repositories(self) -> list[str]:
        names = dict.fromkeys(["config-osg", "oasis", *words(self.options.cvmfs_mounts)])
        domains = {"stash": "osgstorage.org"}
        return [n if "." in n else f"{n}.{domains.get(n, 'opensciencegrid.org')}" for n in names]

    def matches_namespace(self, section: str | None = None) -> bool:
        key = "force_k8s_namespace_matching"
        return not self.lancium and self.ini.switch(key, section, on_unless_no=True)

    def namespace_rule(self, scope: str = "") -> str:
        return f"regexp({scope}RequestK8SNamespace, {literal(self.namespace or FILL_IN)})"

    def apptainer(self, section: str | None = None) -> bool | None:
        """A key that only NRP's version of the legacy provisioner has. None if it is absent."""
        if self.lancium or self.ini.text("apptainer", section) is None:
            return None
        return self.ini.switch("apptainer", section, on_unless_no=True)


def words(text: str) -> list[str]:
    return text.replace(",", " ").split()


def joined(*expressions: str | None) -> str:
    """All of them, on one line; empty if there is none."""
    given = [text for text in expressions if text]
    return all_of(*given) if len(given) > 1 else one_line("".join(given))


def service(work: Conversion) -> None:
    ini = work.ini
    work.out.put("service", "name", work.app_name, "app_name. It marks this provisioner's pilots.")
    if not ini.text("app_name"):
        work.notes.append(f"app_name is not set, so it is taken to be the default, {work.app_name}")
    if (seconds := ini.number("sleep_time", DEFAULT)) is not None:
        work.out.put("service", "poll_interval", f"{max(1, seconds)}s", "sleep_time. The default is 15s.")
    else:
        work.notes.append(
            "the queues are read every 15 s ([service] poll_interval); the legacy default was 120 s"
        )
    for key in ("app_name", "namespace", "k8s_domain"):
        ours, theirs = ini.text(key), ini.text(key, "htcondor")
        if theirs and ours != theirs and (ours or key != "namespace"):
            work.notes.append(f"[htcondor] {key}: left out; the value in [{ini.backend}] is used")
    if work.options.namespace and ini.text("namespace") not in (None, work.namespace):
        work.notes.append("namespace: left out, since --namespace names another")


def pool(work: Conversion) -> None:
    ini, out = work.ini, work.out
    if work.collectors:
        out.put("pool", "collectors", work.collectors, "CONDOR_HOST.")
    else:
        request = "give the old Deployment's CONDOR_HOST here, or import again with --collector"
        out.put_to_do("pool", "collectors", [FILL_IN], request)
    work.notes.append(
        "the pool is read with this host's HTCondor credentials; to use a token, set [pool] token_file"
    )
    if work.options.query_insecure:
        out.put("pool", "authentication", "optional", "HTCONDOR_QUERY_INSECURE.")
    else:
        work.notes.append("if the old Deployment sets HTCONDOR_QUERY_INSECURE=yes, add --query-insecure")
    # No schedd's name has white space in it, but a value that spans lines does.
    schedds = re.sub(r"\\?\s+", "", ini.text("schedd_whitelist_regexp", "htcondor") or "")
    out.put("pool", "schedds", schedds, "schedd_whitelist_regexp.")
    _job_filter(work)


def _job_filter(work: Conversion) -> None:
    parts = {"additional_requirements": work.ini.expression("additional_requirements", "htcondor")}
    if (apptainer := work.apptainer("htcondor")) is not None:
        parts["apptainer"] = f"SingularityImage {'isnt' if apptainer else 'is'} undefined"
    elif not work.lancium:
        work.notes.append(
            "jobs are served with or without a SingularityImage; if you run NRP's version, whose default is"
            " to serve only those with one, add apptainer=yes to [DEFAULT], and import again"
        )
    if matching := work.matches_namespace("htcondor"):
        parts["force_k8s_namespace_matching"] = work.namespace_rule()
        work.notes.append(
            "force_k8s_namespace_matching is on, because it is not set to no: only jobs whose"
            " RequestK8SNamespace matches the namespace are served"
        )
    expression = joined(*parts.values())
    if matching and not work.namespace:
        request = f"put the pilots' namespace in place of {FILL_IN}, or import again with --namespace"
        work.out.put_to_do("pool", "job_filter", expression, request)
    else:
        work.out.put("pool", "job_filter", expression, ", ".join(key for key in parts if parts[key]) + ".")


def scaling(work: Conversion) -> None:
    ini, out = work.ini, work.out
    if (burst := ini.number("max_pods_per_cluster")) is not None:
        out.put("scaling", "first_burst", max(1, burst), "max_pods_per_cluster.")
        work.notes.append(
            "max_pods_per_cluster limited the unclaimed pods of each size; it becomes first_burst, which all"
            " sizes of a flavor share until a pilot has run a job; the limit then grows with the busy pilots"
        )
    if work.lancium:
        return
    newer_keys = (
        ("trial_pods", "trial_pilots", "", "only jobs whose match is unknown get trial pilots"),
        ("backoff_time", "first_pause", "s", "it also applies after pilots fail"),
        ("backoff_max_time", "max_pause", "s", "it also sets how long a bad node is avoided"),
    )
    for old, new, unit, change in newer_keys:
        if number := ini.number(old):
            out.put("scaling", new, f"{number}{unit}" if unit else number, f"{old}.")
            work.notes.append(f"{old} becomes [scaling] {new}; {change}")
        elif number == 0:
            work.notes.append(f"{old}: 0 is left out, as this cannot be turned off; see [scaling] {new}")
    if ini.number("backoff_time") and ini.number("backoff_max_time") is None:
        work.notes.append(
            "backoff_max_time is not set: pauses grew to 8 h; [scaling] max_pause is 1h by default"
        )
    if ini.number("backoff_unclaimed_exits") is not None:
        work.notes.append(
            "backoff_unclaimed_exits has no equivalent: when a pilot ends unclaimed, the service always"
            " pauses new pilots for the jobs that it was started for"
        )
