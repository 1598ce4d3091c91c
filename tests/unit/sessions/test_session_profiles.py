"""The profiles of the JupyterHub spawner."""

import htcondor2
import pytest

from provisioner.sessions.errors import SessionError
from provisioner.sessions.profiles import choose_profile, parse_profiles, profile_form

SUBMIT = {"require_gpus": 'regexp("MIG 1g", DeviceName)', "Requirements": "A || B", "Request_Cpus": "9"}
PROFILES = parse_profiles({"small": {}, '"<mig>': {"gpus": 1, "title": "<b>", "submit": SUBMIT}})


def test_an_operators_commands_add_to_the_job():
    profile = choose_profile(PROFILES, {"profile": '"<mig>'})
    found = htcondor2.Submit(profile.submit_file("hub", "jupyterhub", profile.submit))
    assert found["require_gpus"] == SUBMIT["require_gpus"]
    assert found["requirements"].startswith("(A || B) && ")
    assert (found["request_cpus"], found["transfer_input_files"].split(", ")[1]) == ("1", "jupyterhub")


@pytest.mark.parametrize("options", [{"profile": "large"}, {"profile": ["small"]}, {"gpus": 1}, [], "small"])
def test_what_is_not_offered_is_refused(options):
    assert choose_profile(PROFILES, {}) is PROFILES["small"]
    with pytest.raises(SessionError, match=r"not offered|only option"):
        choose_profile(PROFILES, options)


@pytest.mark.parametrize(
    "values", [{"cpu": 1}, {"memory": 4}, {"submit": {"a": "b\n"}}, {"submit": {"a b": "c"}}, 3]
)
def test_a_wrong_profile_is_named(values):
    with pytest.raises(SessionError, match="the profile 'big' is wrong"):
        parse_profiles({"big": values})


def test_text_stays_text_in_the_form():
    form = profile_form(PROFILES, "<script>")
    assert not {"<mig>", "<b>", "<script>"} & {f"<{tag.partition('>')[0]}>" for tag in form.split("<")}
    assert "1 CPU, 2 GiB, 1 GPU, for 4h" in form
