"""Keeps each schedd's own rules. If they cannot be read, its queue is served without them."""

from provisioner.backoff import SCHEDD_POLICY
from provisioner.pool import policy
from provisioner.pool.collector import Schedd
from provisioner.pool.kept_answer import Call, KeptAnswer
from provisioner.pool.policy import Config, Policy, Records

CONFIG_INTERVAL = 120  # between readings of a configuration


class PolicyReader:
    """For one schedd. Each query has a deadline of its own, so that its failure does not fail the queue's."""

    def __init__(self) -> None:
        self._config = KeptAnswer(Config(), CONFIG_INTERVAL, SCHEDD_POLICY)
        # Its counts of running jobs must be as old as the queue.
        self._records = KeptAnswer(Records(), 0, SCHEDD_POLICY)
        self.problem = ""  # why the limits of a schedd that may have some are not known

    @property
    def latest(self) -> Policy:
        return Policy(self._config.value, self._records.value)

    async def refresh(self, call: Call, schedd: Schedd) -> None:
        await self._config.refresh(call, policy.read_config, schedd)
        if policy.has_records_to_read(schedd, self._config.value):
            await self._records.refresh(call, policy.read_records, schedd, self._config.value)
            errors = {"configuration": self._config.error, "user and project records": self._records.error}
            self.problem = "; ".join(f"its {what} cannot be read: {e}" for what, e in errors.items() if e)
        else:
            self._records, self.problem = KeptAnswer(Records(), 0, SCHEDD_POLICY), ""
