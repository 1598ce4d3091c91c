"""The timeout that HTCondor itself is given."""

import pytest

from provisioner.pool.access import Access


@pytest.mark.parametrize("timeout", [3, 20, 21, 120])
def test_htcondor_waits_for_a_schedd_as_long_as_the_settings_say(timeout, tmp_path):
    assert 20 * int(Access(timeout=timeout).htcondor_config(tmp_path)["TIMEOUT_MULTIPLIER"]) >= timeout
