"""The contract that every backend passes. It needs pytest. See docs/backends/writing-a-backend.md."""

import pytest

pytest.register_assert_rewrite("provisioner.testing.contract")

from provisioner.testing.contract import BackendContract  # noqa: E402
from provisioner.testing.site import Site, make_backend, silent_server, wait_for  # noqa: E402

__all__ = ["BackendContract", "Site", "make_backend", "silent_server", "wait_for"]
