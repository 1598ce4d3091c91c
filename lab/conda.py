"""Install conda-forge packages: python -m lab.conda FOLDER PACKAGE...

It is a program of its own so that it can be run in the host's network from inside the lab's.
"""

import asyncio
import os
import sys

import rattler

from lab.host import CACHE


async def install(folder: str, *packages: str) -> None:
    index = rattler.Gateway(cache_dir=CACHE / "conda-index")
    machine = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], packages, index, virtual_packages=machine)
    await rattler.install(records, folder, cache_dir=CACHE / "conda", show_progress=False)


if __name__ == "__main__":
    asyncio.run(install(*sys.argv[1:]))
    os._exit(0)  # rattler's threads need not wind down
