"""Slurm forgets an ended job within minutes, so each pilot has a private folder with these files:

identity  what the pilot is, written before sbatch      token   until the pilot ends
id        Slurm's job id, written after sbatch          output  what the pilot printed
claim     "started TIME NODE", or "withdrawn"           exit    "CODE TIME [installing]"
drain     empty, or the reason of a request to drain
"""

import re
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from shlex import quote
from urllib.parse import urlencode

from provisioner.backend import (
    Backend,
    BackendError,
    Changed,
    Deadline,
    Finding,
    Launch,
    NoCapacity,
    Observation,
    Pilot,
    PilotReport,
    Rejected,
    State,
    read_secret,
    write_identity,
)
from provisioner_slurm import shell
from provisioner_slurm.job import batch_script, minutes, sbatch_command
from provisioner_slurm.reading import NAME, SQUEUE, WAITING, Folder, Record, ended, parse_listing, pilot_of
from provisioner_slurm.settings import SlurmSettings

ENDINGS_PER_CYCLE = 200
# Errors of sbatch after which the job may exist anyway, and errors that mean "try again later".
_UNANSWERED = re.compile(
    r"timed out|Unable to contact|Zero Bytes|[Cc]onnection|[Cc]ommunication|Unexpected m"
    r"|Message (send|receive)|standby mode|Protocol authentication|Broken pipe"
)
_FULL = re.compile(r"(Max|Grp)Submit|temporarily un|partition not available|queue full")


class SlurmBackend(Backend[SlurmSettings]):
    settings_model = SlurmSettings
    concurrency = 4  # sshd refuses more than ten sessions on a connection

    def __init__(self, name: str, settings: SlurmSettings, service: str) -> None:
        super().__init__(name, settings, service)
        self._service_root = f"{settings.state_dir}/{service}"
        self._root = f"{self._service_root}/{name}"
        self._ended: dict[Folder, Pilot] = {}
        self._requeued: set[Folder] = set()
        self._needs_cleanup = True  # there may be half-made launches; this saves asking Slurm twice a cycle

    def observe(self) -> Observation:
        with self._deadline():
            records = self._list()
            own = {folder: record for folder, record in records.items() if folder.backend == self.name}
            self._needs_cleanup = self._needs_cleanup or bool(self._to_clear(records))
            listed = {folder: record for folder, record in own.items() if not record.half_made}
            listed |= {
                folder: record for folder, record in records.items() if record.is_on_this_cluster_or_ended
            }
            pilots = self._pilots(listed)
        return Observation(
            self.flavors(),
            tuple(pilot for folder, pilot in pilots.items() if folder in own),
            others=tuple(pilot for folder, pilot in pilots.items() if folder not in own),
            cannot_drain="",
        )

    def _pilots(self, records: dict[Folder, Record]) -> dict[Folder, Pilot]:
        pilots = {folder: pilot_of(folder, record) for folder, record in records.items()}
        finished = [folder for folder, record in records.items() if not record.live_job]
        known = self._ended
        known = {folder: known[folder] for folder in finished if folder in known}
        for folder, (claim, code, output) in self._read_exits(
            [f for f in finished if f not in known]
        ).items():
            record = records[folder]
            record.files["claim"] = claim  # a job may start and end while squeue waits
            known[folder] = ended(pilot_of(folder, record), record, code, output)
        self._ended = known
        self._requeued = {folder for folder, record in records.items() if record.requeued}
        for folder in finished:  # until its exit has been read, it is not supply, and it is not removed
            pilots[folder] = known.get(folder) or replace(
                pilots[folder], state=State.STARTING, terminating=True
            )
        return pilots

    def launch(self, launch: Launch) -> None:
        name, token = launch.pilot.name, self.pilot_token()
        folder = self._path(Folder(self.name, name))
        created = int(launch.pilot.created or time.time())
        about = {"image": launch.program.image, "drainable": bool(launch.program.drain_path_env)}
        identity = urlencode({**write_identity(launch.pilot), "created": created, **about})
        script = f"""\
mkdir -p {self._root}; chmod 700 {self._root}
if ! mkdir {folder} 2>/dev/null; then
  cd {folder}
  if [ -s id ] || [ -e claim ]; then exit 0; fi
  jobs=$({self._squeue_command(name)})
  if [ -n "$jobs" ]; then exit 0; fi
fi
cd {folder}
echo {quote(identity)} >identity
touch drain
printf '%s\\n' {quote(token)} >token
printf %s {quote(batch_script(launch, self.settings, folder))} >job.sh
{sbatch_command(launch, self.settings, folder)} job.sh >id 2>errors || {{ echo refused; cat errors; }}
"""
        with self._deadline():
            answer = self._run(script, secret=token)
            if answer.startswith("refused"):
                said = " ".join(answer.replace("sbatch: error:", "").split()[1:])[:400]
                if _UNANSWERED.search(said) or not said:
                    raise BackendError(f"sbatch: {said or 'it was interrupted'}")
                self._withdraw(Folder(self.name, name))
                raise (NoCapacity if _FULL.search(said) else Rejected)(f"sbatch: {said}")

    def maintain(self) -> None:
        if not self._needs_cleanup:
            return
        with self._deadline():
            for folder in self._to_clear(self._list()):
                with suppress(Changed):
                    self._withdraw(folder)
            self._run(f"rm -rf {self._root}/.trash-*")  # left by removals that were interrupted
        self._needs_cleanup = False

    def _to_clear(self, records: dict[Folder, Record]) -> list[Folder]:
        """Launches and withdrawals that were cut short."""
        return [
            folder
            for folder, record in records.items()
            if record.half_withdrawn or (record.half_made and folder.backend == self.name)
        ]

    def remove(self, pilot: Pilot) -> None:
        folder = self._folder_of(pilot)
        if pilot.state is not State.ENDED:
            self._withdraw(folder)
            return
        script = self._delete_command(folder)
        if folder in self._requeued:
            script = f"scancel --me --state=PENDING --name={folder.pilot}\n{script}"
        self._run(script)

    def drain(self, pilot: Pilot, reason: str) -> None:
        # The file is written in place, because the container would not see one that replaced it.
        path = f"{self._path(self._folder_of(pilot))}/drain"
        self._run(f"if [ -e {path} ]; then printf %s {quote(' '.join(reason.split()))} >{path}; fi")

    def evict(self, pilot: Pilot) -> None:
        folder = self._folder_of(pilot)
        with self._deadline():
            if pilot.started is None:
                with suppress(Changed):
                    self._withdraw(folder)
                    return
            # Without --batch, Slurm would signal the pilot's jobs too, and HTCondor might record them
            # as completed. scancel fails if the job has just ended.
            self._run(f"""\
find_ids() {{
  jobs=$({self._squeue_command(folder.pilot)})
  ids=$(echo "$jobs" | awk '$3 == "{self._path(folder)}" && $2 != "COMPLETING" {{ print $1 }}')
}}
find_ids
if [ -n "$ids" ] && ! scancel --batch --signal=TERM $ids; then find_ids; [ -z "$ids" ]; fi""")

    def render(self, launch: Launch) -> str:
        folder = self._path(Folder(self.name, launch.pilot.name))
        command, script = (part(launch, self.settings, folder) for part in (sbatch_command, batch_script))
        return f"{command} <<'END_OF_JOB'\n{script}END_OF_JOB"

    def check(self, launches: Sequence[Launch]) -> Iterator[Finding]:
        reached = self._check_script(
            "Slurm", SQUEUE, "check `command_prefix`, and that squeue is on the PATH there"
        )
        yield reached
        if reached.problem:
            return
        yield self._check_script(
            f"state folder {self._root}",
            f'd={self._root}; until [ -e "$d" ]; do d=$(dirname "$d"); done\n'
            '[ -d "$d" ] && [ -w "$d" ] || { echo "$(id -un) cannot write in $d" >&2; exit 1; }',
            "set `state_dir` to a folder that this account owns and the compute nodes share",
        )
        for launch in launches:
            subject, other = f"flavor {launch.pilot.group.flavor}", launch.program.inside
            yield self._check_job(subject, launch)
            for key, image in (("image", launch.program.image), ("base_image", other.image if other else "")):
                if image.startswith("/"):
                    yield self._check_script(
                        f"{subject}: {key}", f"ls -dL {quote(image)}", "put the image at that path"
                    )

    def report(self, pilot: Pilot) -> PilotReport:
        folder = self._path(self._folder_of(pilot))
        script = (
            f"squeue --me --all --noheader --states=all --name={pilot.name} --format='job %i %T on %P: %r'\n"
            f"echo; tail -c 8192 {folder}/output 2>/dev/null || true"
        )
        events, _, log = f"\n{self._run(script)}".partition("\n\n")
        return PilotReport(tuple(events.strip().splitlines()), log)

    def pilot_token(self) -> str:
        return read_secret(self.settings.token_file)

    def _deadline(self) -> Deadline:
        return Deadline(self.settings.timeout)

    def _run(self, script: str, secret: str = "") -> str:
        with self._deadline():
            return shell.run(self.settings.command_prefix, script, secret)

    def _check_script(self, subject: str, script: str, remedy: str) -> Finding:
        try:
            self._run(script)
        except BackendError as error:
            return Finding(subject, str(error), remedy)
        return Finding(subject)

    def _check_job(self, subject: str, launch: Launch) -> Finding:
        command = sbatch_command(launch, self.settings, self._path(Folder(self.name, launch.pilot.name)))
        # By default, even --test-only accepts a time limit that is over the partition's.
        script = f"""\
said=$({command} --test-only --wrap=true 2>&1) || {{ echo "$said" >&2; exit 1; }}
partition=$(echo "$said" | sed -n 's/.* in partition //p')
[ -z "$partition" ] || sinfo --noheader --partition="$partition" --format=%l || true"""
        try:
            most = self._run(script).strip()
        except BackendError as error:
            remedy = "check its partition, account, qos, gpu, largest shape and time limit against `sinfo`"
            return Finding(subject, str(error), remedy)
        if match := re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):\d+", most):
            days, hours, rest = map(int, match.groups("0"))
            if (asked := minutes(launch, self.settings)) > (days * 24 + hours) * 60 + rest:
                return Finding(
                    subject,
                    f"its jobs ask for {asked} minutes, and the partition allows {most}",
                    "shorten `lifetime`, `retirement` or `time_limit`",
                    warning=bool(self.settings.options(launch.pilot.group.flavor).qos),  # it may allow more
                )
        return Finding(subject)

    def _folder_of(self, pilot: Pilot) -> Folder:
        return pilot.handle if isinstance(pilot.handle, Folder) else Folder(self.name, pilot.name)

    def _path(self, folder: Folder) -> str:
        """No part of it needs quoting."""
        if not re.fullmatch(NAME, folder.pilot):
            raise Rejected(f"{folder.pilot!r} cannot name a pilot")
        return f"{self._service_root}/{folder.backend}/{folder.pilot}"

    def _squeue_command(self, name: str) -> str:
        """A command that prints the state of each unfinished job of a pilot, and its folder."""
        return f"squeue --me --all --noheader --name={name} --format='%i %T %Z'"

    def _delete_command(self, folder: Folder) -> str:
        # The rename is atomic. With `rm` alone, a job could start just after the `claim` file is deleted.
        path, trash = self._path(folder), f"{self._root}/.trash-{folder.pilot}"
        move = f"mkdir -p {self._root}; rm -rf {trash}; mv {path} {trash} || [ ! -d {path} ]"
        return f"if [ -d {path} ]; then {move}; fi; rm -rf {trash}"

    def _list(self) -> dict[Folder, Record]:
        """The pilots of all the service's backends that use this state folder."""
        # Pilots are made and removed while squeue waits for the controller, so the order matters. The signs
        # of a job come before it: if squeue then does not know the job, it has ended. The folders come
        # after it: each job that it shows has its identity by then, unless its folder has been removed.
        script = f"""\
in_folders() (if [ -d {self._service_root} ]; then cd {self._service_root}; ls . >/dev/null; "$@"; fi)
show() {{ for file; do printf '%s\\n' */*/$file; done | xargs grep -sH . || true; }}
folders() {{ show identity drain; printf '%s\\n' */*/; }}
if [ -d {self._root} ]; then ls {self._root}/. >/dev/null; fi
in_folders show id claim exit
{SQUEUE}
in_folders folders
[ -d {self._service_root} ] || echo missing"""
        listing = self._run(script)
        records = parse_listing(listing, self._service_root)
        if records and "missing" in listing.splitlines():  # or each queued job would be cancelled
            raise BackendError(
                f"{self._service_root} is missing, but Slurm has jobs that use it; mount its file system,"
                " or make it again with mkdir if it was deleted"
            )
        return records

    def _read_exits(self, folders: list[Folder]) -> dict[Folder, tuple[str, str, str]]:
        """The claim, the exit line and the end of the output of ended pilots."""
        if not (paths := {self._path(folder): folder for folder in folders[:ENDINGS_PER_CYCLE]}):
            return {}
        # NUL separates the fields. It is removed from the output, so no pilot can forge another's.
        script = f"""\
for path in {" ".join(paths)}; do
  cd $path 2>/dev/null || continue
  printf '%s\\0' $path "$(cat claim 2>/dev/null || true)" "$(cat exit 2>/dev/null || true)"
  tail -c 8192 output 2>/dev/null | tr -d '\\000'; printf '\\0'
done"""
        parts = self._run(script).split("\0")
        rows = zip(parts[0::4], parts[1::4], parts[2::4], parts[3::4], strict=False)
        return {paths[path]: (claim, code, output) for path, claim, code, output in rows}

    def _withdraw(self, folder: Folder) -> None:
        """scancel alone could hit a job that has just started. The `claim` file prevents that."""
        name, path, waiting = folder.pilot, self._path(folder), f" ({'|'.join(WAITING)})$"
        # scancel fails if the job has just started, or if another withdrawal has cancelled it.
        script = f"""\
find_jobs() {{
  jobs=$({self._squeue_command(name)}) || exit
  jobs=$(echo "$jobs" | awk '$3 == "{path}" {{ print $1, $2 }}')
}}
find_jobs
if echo "$jobs" | grep -qvE '^$|{waiting}'; then echo changed; exit 0; fi
(set -C; echo withdrawn >{path}/claim) 2>/dev/null || [ -e {path}/claim ] || [ ! -d {path} ] ||
  {{ echo "cannot write in {path}" >&2; exit 1; }}
if grep -qs started {path}/claim; then echo changed; exit 0; fi
if [ -n "$jobs" ] && ! scancel --state=PENDING $(echo "$jobs" | cut -d' ' -f1); then
  find_jobs
  if echo "$jobs" | grep -qE '{waiting}'; then exit 1; fi
fi
{self._delete_command(folder)}"""
        if self._run(script).strip() == "changed":
            raise Changed(f"pilot {name} has started")
