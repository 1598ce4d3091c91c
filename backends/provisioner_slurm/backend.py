"""Slurm forgets an ended job within minutes, so each pilot has a private folder that outlasts it.

identity  what the pilot is, written before sbatch      token   until the pilot ends
id        Slurm's job id, written after sbatch          output  what the pilot printed
claim     "started TIME NODE", or "withdrawn"           exit    "CODE TIME"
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
from provisioner_slurm.reading import NAME, SQUEUE, Record, ended, parse_listing, pilot_of
from provisioner_slurm.settings import SlurmSettings

ENDINGS_PER_CYCLE = 200
# What sbatch says when the job may have been taken all the same, and when it may be taken later.
_UNANSWERED = re.compile(r"timed out|Unable to contact|Zero Bytes|[Cc]onnection|Communication|Unexpected m")
_FULL = re.compile(r"(Max|Grp)Submit|temporarily un|partition not available|queue full")


class SlurmBackend(Backend[SlurmSettings]):
    settings_model = SlurmSettings
    concurrency = 4  # sshd turns away more than ten sessions on a connection

    def __init__(self, name: str, settings: SlurmSettings, service: str) -> None:
        super().__init__(name, settings, service)
        self._root = f"{settings.state_dir}/{service}/{name}"
        self._ended: dict[str, Pilot] = {}
        self._untidy = True  # there may be half-made launches; saves asking Slurm twice a cycle

    def observe(self) -> Observation:
        records = self._list()
        self._untidy = self._untidy or any(record.half_made for record in records.values())
        pilots = {name: pilot_of(name, r, self.name) for name, r in records.items() if not r.half_made}
        over = [name for name in pilots if not records[name].live_job]
        known = self._ended
        known = {name: known[name] for name in over if name in known}
        for name, (code, output) in self._last_words([n for n in over if n not in known]).items():
            known[name] = ended(pilots[name], records[name], code, output)
        self._ended = known
        for name in over:  # one that has not been read yet is neither supply nor to be removed
            pilots[name] = known.get(name) or replace(pilots[name], state=State.STARTING, terminating=True)
        return Observation(self.flavors(), tuple(pilots.values()))

    def launch(self, launch: Launch) -> None:
        name, token = launch.pilot.name, self.pilot_token()
        folder = self._folder(name)
        created = int(launch.pilot.created or time.time())
        identity = urlencode({**write_identity(launch.pilot), "created": created})
        script = f"""\
mkdir -p {self._root}; chmod 700 {self._root}
if ! mkdir {folder} 2>/dev/null; then
  cd {folder}
  if [ -s id ] || [ -e claim ]; then exit 0; fi
  jobs=$({self._jobs_of(name)})
  if [ -n "$jobs" ]; then exit 0; fi
fi
cd {folder}
echo {quote(identity)} >identity
printf '%s\\n' {quote(token)} >token
printf %s {quote(batch_script(launch, self.settings, folder))} >job.sh
{sbatch_command(launch, self.settings, folder)} job.sh >id 2>errors || {{ echo refused; cat errors; }}
"""
        answer = self._run(script, secret=token)
        if answer.startswith("refused"):
            said = " ".join(answer.replace("sbatch: error:", "").split()[1:])[:400]
            if _UNANSWERED.search(said) or not said:
                raise BackendError(f"sbatch: {said or 'it was cut short'}")
            self._withdraw(name)
            raise (NoCapacity if _FULL.search(said) else Rejected)(f"sbatch: {said}")

    def maintain(self) -> None:
        if self._untidy:
            for name, record in self._list().items():
                if record.half_made:
                    with suppress(Changed):
                        self._withdraw(name)
            self._run(f"rm -rf {self._root}/.trash-*")  # of removals that were cut short
            self._untidy = False

    def remove(self, pilot: Pilot) -> None:
        if pilot.state is not State.ENDED:
            self._withdraw(pilot.name)
        else:
            self._run(self._erase(pilot.name))

    def render(self, launch: Launch) -> str:
        folder = self._folder(launch.pilot.name)
        command, script = (part(launch, self.settings, folder) for part in (sbatch_command, batch_script))
        return f"{command} <<'END_OF_JOB'\n{script}END_OF_JOB"

    def check(self, launches: Sequence[Launch]) -> Iterator[Finding]:
        reached = self._try("Slurm", SQUEUE, "check `command_prefix`, and that squeue is on the PATH there")
        yield reached
        if reached.problem:
            return
        yield self._try(
            f"state folder {self._root}",
            f'd={self._root}; until [ -e "$d" ]; do d=$(dirname "$d"); done\n'
            '[ -d "$d" ] && [ -w "$d" ] || { echo "$(id -un) cannot write in $d" >&2; exit 1; }',
            "set `state_dir` to a folder of this account's that the compute nodes see too",
        )
        for launch in launches:
            subject, image = f"flavor {launch.pilot.group.flavor}", launch.program.image
            yield self._try_job(subject, launch)
            if image.startswith("/"):
                yield self._try(f"{subject}: image", f"ls -dL {quote(image)}", "put the image at that path")

    def report(self, pilot: Pilot) -> PilotReport:
        folder = self._folder(pilot.name)
        script = (
            f"squeue --me --all --noheader --states=all --name={pilot.name} --format='job %i %T on %P: %r'\n"
            f"echo; tail -c 8192 {folder}/output 2>/dev/null || true"
        )
        events, _, log = f"\n{self._run(script)}".partition("\n\n")
        return PilotReport(tuple(events.strip().splitlines()), log)

    def pilot_token(self) -> str:
        return read_secret(self.settings.token_file)

    def _run(self, script: str, secret: str = "") -> str:
        with Deadline(self.settings.timeout):
            return shell.run(self.settings.command_prefix, script, secret)

    def _try(self, subject: str, script: str, remedy: str) -> Finding:
        try:
            self._run(script)
        except BackendError as error:
            return Finding(subject, str(error), remedy)
        return Finding(subject)

    def _try_job(self, subject: str, launch: Launch) -> Finding:
        command = sbatch_command(launch, self.settings, self._folder(launch.pilot.name))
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

    def _folder(self, name: str) -> str:
        """Every part of it is checked to need no quoting."""
        if not re.fullmatch(NAME, name):
            raise Rejected(f"{name!r} cannot name a pilot")
        return f"{self._root}/{name}"

    def _jobs_of(self, name: str) -> str:
        """A command that prints the state of each unfinished job of a pilot, and its folder."""
        return f"squeue --me --all --noheader --name={name} --format='%i %T %Z'"

    def _erase(self, name: str) -> str:
        # The rename is atomic: no job can claim a folder that has lost only its claim.
        folder = self._folder(name)
        trash = f"{self._root}/.trash-{name}"
        return f"if [ -d {folder} ]; then rm -rf {trash}; mv {folder} {trash}; fi; rm -rf {trash}"

    def _list(self) -> dict[str, Record]:
        # Files come first: a job whose id we have read is over if squeue, asked later, does not know it.
        script = f"""\
if [ -d {self._root} ]; then
  cd {self._root}; ls . >/dev/null
  for folder in */; do echo "$folder"; done
  printf '%s\\n' */identity */id */claim | xargs grep -sH . || true
fi
{SQUEUE}"""
        return parse_listing(self._run(script), self._root)

    def _last_words(self, names: list[str]) -> dict[str, tuple[str, str]]:
        """The exit line and the end of the output of ended pilots."""
        if not (names := names[:ENDINGS_PER_CYCLE]):
            return {}
        # A pilot's own output has no NUL left in it, so it cannot pass for another's.
        script = f"""\
for name in {" ".join(names)}; do
  cd {self._root}/$name 2>/dev/null || continue
  printf '%s\\0%s\\0' $name "$(cat exit 2>/dev/null || true)"
  tail -c 8192 output 2>/dev/null | tr -d '\\000'; printf '\\0'
done"""
        parts = self._run(script).split("\0")
        return {
            name: (code, text) for name, code, text in zip(*(parts[n::3] for n in range(3)), strict=False)
        }

    def _withdraw(self, name: str) -> None:
        """scancel reads a job's state and then cancels it, so the claim is what makes this safe."""
        folder = self._folder(name)
        script = f"""\
jobs=$({self._jobs_of(name)})
jobs=$(echo "$jobs" | awk '$3 == "{folder}" {{ print $1, $2 }}')
if echo "$jobs" | grep -qvE '^$| PENDING$'; then echo changed; exit 0; fi
if [ -d {folder} ]; then
  (set -C; echo withdrawn >{folder}/claim) 2>/dev/null || [ -e {folder}/claim ] ||
    {{ echo "cannot write in {folder}" >&2; exit 1; }}
  if grep -q started {folder}/claim; then echo changed; exit 0; fi
fi
if [ -n "$jobs" ]; then scancel --state=PENDING $(echo "$jobs" | cut -d' ' -f1); fi
{self._erase(name)}"""
        if self._run(script).strip() == "changed":
            raise Changed(f"pilot {name} has started")
