"""The time and the memory of a cycle: against the baseline, and as the input grows."""

import shutil
import statistics

from benchmarks.scale import load
from benchmarks.scale.results import Figures, Results, measure
from lab.host import LabError
from lab.pool import Schedd
from lab.sandbox import Sandbox

JOBS, CLASSES, PILOTS = 100_000, 200, 10_000
SUBMITTERS = 1000
BASELINE_RUNS = 3
DISTINCT_BOUND = {"wall": 10, "memory": 600}  # seconds and MiB, when all jobs differ
# HTCondor's own intervals in place of the lab's short ones; the made-up slots are never advertised again.
HTCONDOR = {"SCHEDD_INTERVAL": 300, "SCHEDD_MIN_INTERVAL": 5, "CLASSAD_LIFETIME": 86400}
# After a large submission, a schedd says that it is too busy to start jobs. Then none would be planned for.
HTCONDOR |= {"CURB_MATCHMAKING": False}


class Cycles:
    def __init__(self, sandbox: Sandbox, results: Results, size: float) -> None:
        self.results, self.jobs, self.pilots = results, round(JOBS * size), round(PILOTS * size)
        self.pool = sandbox.pool(HTCONDOR)
        self.namespace = sandbox.namespace(self.pool)
        self.service = sandbox.service(self.pool, self.namespace)
        self.tokens = sandbox.folder / "tokens"
        self.advertise: list[str] = []

    def run(self) -> None:
        pilot = load.real_pilot(self.pool, self.namespace, self.service)
        self.pool.stop("negotiator", "TERM")  # it would match jobs to slots that are not there
        # With its quota full, the service plans for every job and launches nothing.
        self.service.configure({"backends": {"lab": {"quota": {"pilots": self.pilots}}}})
        load.submit(self.pool.schedd, self.jobs, CLASSES)
        try:
            self.advertise = load.add_pilots(self.pool, self.namespace, pilot, self.pilots)
            self._growth(self._against_baseline())
        finally:
            load.remove_pods(self.namespace)

    def _checked(self, title: str, figures: Figures, jobs: int) -> Figures:
        self.results.show(title, figures)
        if (figures["jobs"], figures["pilots"]) != (jobs, self.pilots):
            raise LabError(f"it should have seen {jobs} jobs and {self.pilots} pilots")
        return figures

    def _ours(self, title: str, schedd: Schedd, jobs: int, what: str = "steady") -> Figures:
        self.service.configure({"pool": {"schedds": schedd.name}})
        figures = measure("ours", what, self.service.settings_file, schedd.folder, *self.advertise)
        if not self._checked(title, figures, jobs)["submitters"]:
            raise LabError("it should have planned for these jobs")
        return figures

    def _against_baseline(self) -> Figures:
        self.tokens.mkdir()
        shutil.copy(self.pool.read_token_file, self.tokens)
        arguments = (self.pool.address, self.tokens, self.namespace.kubeconfig, self.namespace.name)
        runs = [measure("baseline", *arguments) for _ in range(BASELINE_RUNS)]
        medians = {key: statistics.median(run[key] for run in runs) for key in runs[0]}
        baseline = self._checked("baseline", medians, self.jobs)
        ours = self._ours("ours", self.pool.schedd, self.jobs, "compared")
        target = self.results.target
        target(
            "times faster than the baseline, grouping the whole queue",
            baseline["wall"] / ours["wall"],
            least=20,
        )
        target("the same, grouping only new jobs", baseline["wall"] / ours["new_jobs_only"], least=20)
        target("the same, as the mean of both kinds", baseline["wall"] / ours["mean"], least=20)
        target("cycles that missed new jobs", ours["unseen"], most=0)
        target("times faster than the baseline, CPU", baseline["cpu"] / ours["cpu"], least=20)
        target("times the bare queries", ours["over_bare"], most=2)
        target("times less memory than the baseline", baseline["memory"] / ours["memory"], least=3)
        target("per cent of the schedd's time", 100 * ours["share"], most=5)
        return ours

    def _on_new_schedd(self, title: str, classes: int, submitters: int = 0) -> Figures:
        schedd = self.pool.add_schedd(f"classes{classes}-{submitters}")
        load.submit(schedd, self.jobs, classes, submitters)
        figures = self._ours(title, schedd, self.jobs)
        schedd.stop("schedd")
        return figures

    def _growth(self, before: Figures) -> None:
        one = self._on_new_schedd("ten times the classes", 10 * CLASSES)
        self.results.tenfold(before, one)
        distinct = self._on_new_schedd("all jobs differ", self.jobs)
        for key, bound in DISTINCT_BOUND.items():
            self.results.target(key, distinct[key], most=bound)
        # This comes last, as pilots are asked to drain for the new submitters.
        many = self._on_new_schedd("ten times the classes, of 1,000 submitters", 10 * CLASSES, SUBMITTERS)
        if many["submitters"] < SUBMITTERS:
            raise LabError(f"it should have seen {SUBMITTERS} submitters")
        self.results.target("times the CPU with one submitter", many["cpu"] / one["cpu"], most=1.2)
