"""The fake backend keeps the same contract as the real ones."""

import subprocess
import sys

import pytest

from provisioner.testing import BackendContract, FakeBackend, FakeSite


@pytest.fixture
def site():
    site = FakeSite()
    site.can_be_priced = True
    return site


class TestFakeBackend(BackendContract):
    def backend(self, name="site", service="contract", **overrides):
        """It has no entry point, so that no settings file can name it."""
        settings = FakeBackend.settings_model.model_validate({**self._site.settings(), **overrides})
        return FakeBackend(name, settings, service, self._site)


def test_the_simulator_and_the_fake_backend_need_no_pytest():
    code = "import sys; sys.modules['pytest'] = None; import provisioner.simulation.runs, provisioner.testing"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, "")
