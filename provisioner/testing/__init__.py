"""For testing backends: the contract that each one passes, and a fake backend.

Only `BackendContract` needs pytest. See docs/backends/writing-a-backend.md.
"""

from typing import TYPE_CHECKING

from provisioner.testing.fake import FakeBackend, FakeSite
from provisioner.testing.site import Site, make_backend, silent_server, wait_for

if TYPE_CHECKING:
    from provisioner.testing.contract import BackendContract

__all__ = ["BackendContract", "FakeBackend", "FakeSite", "Site", "make_backend", "silent_server", "wait_for"]


def __getattr__(name: str) -> object:
    if name != "BackendContract":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import pytest

    pytest.register_assert_rewrite("provisioner.testing.contract")
    from provisioner.testing.contract import BackendContract

    globals()[name] = BackendContract
    return BackendContract
