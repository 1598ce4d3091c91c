"""One user's sessions in the access point's schedd."""

import json
import re
from dataclasses import dataclass

from provisioner.expressions import literal
from provisioner.sessions.account import Account, summary
from provisioner.sessions.errors import NoAnswer, SessionError
from provisioner.sessions.session import ATTRIBUTES, Session

_UNREACHABLE = re.compile(r"Failed to connect|Can't find address|CEDAR:6001|Unable to locate", re.IGNORECASE)


@dataclass(frozen=True)
class Schedd:
    account: Account

    async def setting(self, name: str) -> str:
        code, output, _ = await self.account.run("condor_config_val", name)
        return "" if code else output.strip()

    async def submit(self, text: str) -> int:
        """From the home, which is then where the job's files come back."""
        command = ("sh", "-c", "cd && exec condor_submit -terse")
        code, output, errors = await self.account.run(*command, stdin=text)
        if not code and (found := re.search(r"^(\d+)\.0\b", output, re.MULTILINE)):
            return int(found[1])
        if _UNREACHABLE.search(errors):
            raise _no_answer(errors)
        raise SessionError(f"HTCondor did not accept the session: {summary(errors)}")

    async def sessions(self, number: int | None = None) -> list[Session]:
        return await self._ads("condor_q", number=number)

    async def past_session(self, number: int) -> Session | None:
        """Only recent history is read, since all of it can take minutes."""
        try:
            found = await self._ads("condor_history", "-match", "1", "-scanlimit", "20000", number=number)
        except NoAnswer:  # for example, the site keeps none
            return None
        return found[0] if found else None

    async def edit(self, number: int, name: str, value: int, *, forward: bool = False) -> None:
        """Without `forward`, a running job keeps the old value."""
        await self._call("condor_qedit", *["-forward"] * forward, f"{number}.0", name, str(value))

    async def remove(self, number: int) -> None:
        try:
            await self._call("condor_rm", f"{number}.0")
        except NoAnswer:
            if any(session.state != "ended" for session in await self.sessions(number)):
                raise

    async def reschedule(self) -> None:
        await self.account.run("condor_reschedule")

    async def _ads(self, *command: str, number: int | None) -> list[Session]:
        own = f"isString(PilotSession) && Owner =?= {literal(self.account.name)}"
        constraint = own if number is None else f"ClusterId == {number} && {own}"
        output = await self._call(
            *command, "-constraint", constraint, "-json", "-attributes", ",".join(ATTRIBUTES)
        )
        try:
            return [Session(ad) for ad in json.loads(output.strip() or "[]", strict=False)]
        except ValueError:
            raise NoAnswer(f"The output of {command[0]} cannot be read.") from None

    async def _call(self, *command: str) -> str:
        code, output, errors = await self.account.run(*command)
        if code:
            raise _no_answer(errors or output)
        return output


def _no_answer(errors: str) -> NoAnswer:
    first_lines = summary(errors.partition("Extra Info:")[0])
    return NoAnswer(
        f"The schedd does not answer. Try again, or tell the administrator. HTCondor says: {first_lines}"
    )
