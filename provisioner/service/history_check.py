"""For `check`: whether each schedd has the records from which usage is counted."""

import asyncio
from functools import partial

from provisioner.backend import Finding
from provisioner.pool import history
from provisioner.pool.access import PoolError
from provisioner.pool.reader import PoolReader

_NO_EPOCHS = (
    "it keeps no epoch history, so the usage of a job that runs more than once may be incomplete",
    "set JOB_EPOCH_HISTORY = $(SPOOL)/epoch_history on the schedd, as is the default from HTCondor 23.10 on",
)
_NONE = (
    "it keeps no history that can be read, so the usage of short jobs is not recorded",
    "on the schedd, set HISTORY and JOB_EPOCH_HISTORY, and do not set HISTORY_HELPER_MAX_CONCURRENCY to 0",
)
_REFUSED = "give [pool] token_file a token with which the schedd grants READ, and check its HISTORY_HELPER"


async def check_histories(pool: PoolReader) -> list[Finding]:
    names = [each.name for each in pool.states() if each.kind == "schedd" and each.ok]
    return await asyncio.gather(*(_check(pool, name) for name in names if name in pool.schedds))


async def _check(pool: PoolReader, name: str) -> Finding:
    subject = f"schedd {name}: history"
    try:
        ask = partial(pool.usage_queries.call, name, 0, history.newest, pool.schedds[name])
        jobs, epochs = await ask("history"), await ask("epochs")
    except (PoolError, OSError) as error:
        problem = f"it cannot be read ({error}), so usage is not recorded in full"
        return Finding(subject, problem, _REFUSED, warning=True)
    if epochs is None:
        return Finding(subject, *(_NONE if jobs is None else _NO_EPOCHS), warning=True)
    return Finding(subject)
