"""The guard's loop and its decisions: python3 -m guard STARTD_PID, in the pilot's directory"""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from guard import hooks, processes
from guard.jobs import MEMORY, Job, Jobs
from guard.resources import MIB, Disk, Memory
from guard.schedule import LONGEST_SLEEP, Schedule
from guard.startd import Startd

KILL_MARGIN = 128 * MIB  # well within the default headroom of 512 MiB
SMALL_FILES = 32 * MIB  # files of no running job may use this much of the headroom
LONGEST_STOP = 30  # seconds; a policy that never holds the job must not leave it stopped for ever


class Guard:
    def __init__(self, directory: Path, startd: int) -> None:
        cpus, memory_mib, disk_kib = map(int, _settings("NUM_CPUS", "MEMORY", "DISK"))
        shared = [Path(name) for name in os.environ.get("PILOT_PRIVATE_DIRECTORIES", "").split()]
        self._jobs = Jobs(startd, directory / "execute")
        self._startd = Startd(directory)
        self._memory = Memory(memory_mib * MIB, shared)
        self._kernel_kills = self._memory.kernel_kills()
        self._kernel_killed_at = float("-inf")
        self._memory_schedule = Schedule(self._memory, cpus)
        # Scanning a sandbox can take long, so memory is checked after each file.
        disk = Disk(disk_kib * 1024, shared, directory / "execute", self._check_memory)
        self._schedules = (self._memory_schedule, Schedule(disk, cpus))
        self._hooks = hooks.Hooks(Path("guard.socket"))  # the whole path may be too long for a socket
        self._waiting: dict[Job, hooks.Call] = {}

    def run(self) -> None:
        while True:
            for schedule in self._schedules:
                if schedule.is_due():
                    self._jobs.refresh()
                    self._enforce(schedule)
            self._clean_up()
            for job in self._jobs.running:
                if job.stopped_for and time.monotonic() > job.stopped_at + LONGEST_STOP:
                    self._kill(job)
            self._startd.read_slot_sizes(self._jobs.running)
            self._end_hooks_of_held_jobs()
            self._startd.report_overruns(self._jobs.running)
            sleep = max(0, min(schedule.check_at for schedule in self._schedules) - time.monotonic())
            if not self._jobs.running:
                sleep = LONGEST_SLEEP  # a new job's hook interrupts the sleep
            elif self._waiting or self._startd.has_open_query():
                sleep = min(sleep, 0.1)
            if call := self._hooks.next_call(sleep):
                self._answer(call)

    def _check_memory(self) -> None:
        if self._memory_schedule.is_due():
            self._jobs.refresh()
            self._enforce(self._memory_schedule)

    def _enforce(self, schedule: Schedule, *, quick: bool = False) -> None:
        """When jobs together use more than the pilot has, stops the job that most exceeds its slot."""
        resource, jobs = schedule.resource, self._jobs.running
        self._find_kernel_kill()
        if schedule.measure(jobs, quick=quick) >= 0:
            return
        alive = [job for job in jobs if not (job.killed or job.ended)]

        def overrun() -> int:
            return sum(job.used[resource.name] for job in alive) - resource.size

        resource.shared.make_room(max(0, -overrun()) + SMALL_FILES, keep=alive)
        if overrun() <= 0:
            return
        worst = max(alive, key=lambda job: job.excess(resource.name))
        if resource is self._memory and len(worst.processes) > 1 and not worst.stopped_for:
            # Shared pages can count twice while processes come and go. In a stopped job they cannot.
            self._jobs.send(worst, signal.SIGSTOP)
            schedule.measure(jobs, quick=quick)
            if overrun() <= 0 or worst.excess(MEMORY) <= 0:
                self._jobs.send(worst, signal.SIGCONT)
                return
        self._stop(worst, resource.name)
        # A stopped job keeps its memory and files, and a system call in progress can still allocate more.
        if overrun() > KILL_MARGIN:
            self._kill(worst)
            resource.free(worst)

    def _find_kernel_kill(self) -> None:
        """If the guard was too late, the kernel has killed a process. Kill and hold the rest of its job."""
        before, self._kernel_kills = self._kernel_kills, self._memory.kernel_kills()
        events = {job: call.event for job, call in self._waiting.items()}
        jobs = [job for job in self._jobs.running if events.get(job) != "start"]
        victims = []
        if self._kernel_kills > before:
            self._kernel_killed_at = time.monotonic()
            victims = [job for job in jobs if job.excess(MEMORY) > 0 or len(jobs) == 1]
        if time.monotonic() < self._kernel_killed_at + LONGEST_STOP:
            victims = [job for job in jobs if events.get(job) == "killed" and not job.killed] or victims
        if victims:
            victim = max(victims, key=lambda job: job.excess(MEMORY))
            self._stop(victim, MEMORY)
            self._kill(victim)

    def _stop(self, job: Job, resource: str) -> None:
        if not job.stopped_for:
            job.stopped_for, job.stopped_at = resource, time.monotonic()
            self._jobs.send(job, signal.SIGSTOP)
            _log(f"the pilot's {resource} is used up: stopped the job in {job.slot}")

    def _kill(self, job: Job) -> None:
        if not job.killed:
            job.killed = True
            self._jobs.send(job, signal.SIGKILL)
            _log(f"killed the job in {job.slot}")

    def _clean_up(self, starting: Job | None = None) -> None:
        """Removes what ended jobs have left in the shared directories."""
        gone = self._jobs.take_gone()
        if not (gone or starting):
            return
        # Jobs of one account may use each other's files, so those stay until the last of them has ended.
        # Files of root belong to no job.
        others = [job for job in self._jobs.running if job is not starting]
        in_use = {job.uid for job in others} | {0}
        for job in gone:
            if processes.OWNER_UID:  # HTCondor can lose a detached process of a job that shares its account
                self._jobs.send(job, signal.SIGKILL)
            if job.uid == os.getuid():
                continue
            if job.uid not in in_use:  # the next job of this slot has the same account
                subprocess.run(["ipcrm", "--all"], user=job.uid, stderr=subprocess.DEVNULL, check=False)
        held = [job for job in gone if job.over_since]
        for schedule in self._schedules:
            schedule.measure(others, quick=True)
            schedule.resource.shared.remove(lambda file: file.uid not in in_use or file.owner in held)

    def _answer(self, call: hooks.Call) -> None:
        self._jobs.refresh()
        job = hooks.caller(call, self._jobs.running)
        if job is None or job in self._waiting:
            call.connection.close()
            return
        job.hook, self._waiting[job] = call.pid, call
        if call.event == "start":
            self._clean_up(starting=job)
        for schedule in self._schedules:
            self._enforce(schedule, quick=True)
        if call.event in ("exit", "killed") and job.stopped_for:
            self._kill(job)  # the hook ends when the job is on hold
        else:
            self._end_hook(job)

    def _end_hooks_of_held_jobs(self) -> None:
        for job in list(self._waiting):
            if job not in self._jobs.running or self._startd.has_held(job):
                self._end_hook(job)

    def _end_hook(self, job: Job) -> None:
        call = self._waiting.pop(job)
        job.hook, job.ended = 0, call.event != "start"
        self._startd.report_overruns(self._jobs.running)  # before the slot can have another job
        call.connection.close()


def _settings(*names: str) -> list[str]:
    return subprocess.run(
        ["condor_config_val", *names], capture_output=True, text=True, check=True
    ).stdout.split()


def _log(text: str) -> None:
    print(time.strftime("%FT%T%z"), text, flush=True)


if __name__ == "__main__":
    Guard(Path.cwd(), int(sys.argv[1])).run()
