"""Whatever an operator's file holds, it is read or refused with a reason. Nothing else is raised."""

import base64
import codecs
import copy
import json
import math
from contextlib import suppress
from pathlib import Path

import pytest
import tomli
from hypothesis import example, given, settings
from hypothesis import strategies as st

from paths import ROOT
from provisioner import pilot
from provisioner.backend import make_backend
from provisioner.config import legacy, values
from provisioner.config.legacy.ini import KEYS
from provisioner.config.loading import SettingsError, load, validate
from provisioner.pool.access import PoolError, expiry, read_tokens
from provisioner.reporting.explain import parse_job
from provisioner.simulation.history import read_history
from provisioner.simulation.traces.records import BadHistory

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)

CONFIGS = sorted((ROOT / "configs").glob("*.toml"))
DOCUMENTS = [tomli.loads(path.read_text()) for path in CONFIGS]
PIECES = ["0", "1", "9" * 30, ".", "-", "e9", "٣", "²", " ", "s", "h", "Gi", "m", "(", "{9999999999}", "~"]
PIECES += ["\0", "\n", "/", "%", "%(a)s", ":", ",", '"', "\\", "#", "[", "]", "=", "a", "é", "^", "true"]
words = st.lists(st.sampled_from(PIECES), max_size=4).map("".join)
numbers = st.sampled_from([0, -1, 1, 2**63, 10**30, 0.5, 1e-9, 1e300, math.nan, math.inf, True])
anything = st.recursive(
    words | numbers,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(words, inner, max_size=2),
    max_leaves=3,
)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz") / "file"


def places(table):
    for key, value in table.items() if isinstance(table, dict) else enumerate(table):
        yield table, key
        if isinstance(value, dict | list):
            yield from places(value)


def use(document):
    """What loads must also be usable. Neither step reaches any backend."""
    try:
        loaded = validate(document, Path("provisioner.toml"))
    except SettingsError as error:
        assert error.problems and all(error.problems)
    else:
        for name in loaded.backends:
            if loaded.backends[name].type != "eks":  # its flavors come from AWS
                for flavor in make_backend(loaded, name).flavors():
                    assert "START" in pilot.slot_template(loaded, flavor).attributes


@seeded
@given(st.sampled_from(range(len(DOCUMENTS))), st.integers(0, 999), anything)
def test_settings_with_any_value_anywhere(number, place, value):
    document = copy.deepcopy(DOCUMENTS[number])
    found = list(places(document))
    table, key = found[place % len(found)]
    table[key] = value
    use(document)


@pytest.mark.parametrize(
    ("pool", "gpu"),
    [
        ({"schedds": "a{9999999999}"}, {}),
        ({"schedds": "(" * 5000}, {}),
        ({"token_file": "~nobody-of-this-name/token"}, {}),
        ({"job_filter": "(" * 9000 + "a" + ")" * 9000}, {}),
        ({}, {"runtime": 1e-9}),
        ({}, {"runtime": 1e300}),
    ],
)
def test_settings_that_trouble_a_library(pool, gpu):
    backends = {"a": {"type": "kubernetes", "flavors": {"b": {"gpu": gpu}}}}
    use({"pool": {"collectors": ["cm"], **pool}, "pilot": {"image": "x"}, "backends": backends})


@seeded
@given(
    st.sampled_from(CONFIGS),
    st.integers(0, 9999),
    st.integers(0, 9),
    st.binary(max_size=3) | words.map(str.encode),
)
@example(CONFIGS[0], 0, 0, b"a = " + b"9" * 5000 + b"\n")
@example(CONFIGS[0], 0, 0, b"a = " + b"[" * 5000 + b"\n")
def test_a_damaged_settings_file(file, original, at, lost, added):
    data = original.read_bytes()
    at %= len(data)
    file.write_bytes(data[:at] + added + data[at + lost :])
    try:
        assert load(file).backends
    except SettingsError as error:
        assert str(file) in str(error)


@seeded
@given(words | numbers)
def test_durations_sizes_and_job_ids_are_in_range_or_refused(text):
    with suppress(ValueError):
        assert 0 <= values.parse_duration(text) <= 3650 * 86400
    with suppress(ValueError):
        assert values.parse_size(text) >= 0
    with suppress(ValueError):
        assert all(0 <= number < 10**9 for number in parse_job(str(text))[1:])


@seeded
@given(st.integers(0, 999), st.integers(0, 10**9 - 1), st.sampled_from(["", " "]))
def test_durations_sizes_and_job_ids_read_as_written(small, large, gap):
    assert values.parse_duration(f"{small}h{gap}{large % 60}{gap}M") == small * 3600 + large % 60 * 60
    assert values.parse_size(f"{gap}{large}{gap}Gi") == large * 1024
    assert parse_job(f"{gap}ap@x#{large}.{small}#17") == ("ap@x", large, small)


@seeded
@given(
    anything | st.dictionaries(st.just("exp"), anything | st.just(10**400)), st.binary(max_size=9), st.data()
)
@example({"exp": 10**400}, b"", None)
def test_a_token_file(file, claims, junk, data):
    body = base64.urlsafe_b64encode(json.dumps(claims).encode() + b" " * 8).decode().rstrip("=")
    token = f"eyJhbGciOi.{body}.c2lnbmF0dXJl"
    encoding = data.draw(st.sampled_from(["utf-8", "utf-8-sig", "utf-16"])) if data else "ascii"
    file.write_bytes(f"# mine\r\n {token}\t\r\n".encode(encoding))
    assert read_tokens(file) == (token,)
    assert expiry(token) is None or math.isfinite(expiry(token))
    file.write_bytes(codecs.BOM_UTF8 + token.encode() + junk)
    try:
        assert read_tokens(file)
    except PoolError as error:
        assert body not in str(error)


@seeded
@given(
    st.sampled_from(["k8s", "lancium"]).flatmap(
        lambda section: st.tuples(
            st.just(section), st.dictionaries(st.sampled_from(KEYS[section].split()), words, max_size=3)
        )
    ),
    st.just("") | words,
)
def test_a_legacy_file(file, content, junk):
    section, keys = content
    lines = [f"{key} = {text}" for key, text in {"app_name": "wn", **keys}.items()]
    file.write_text("\n".join([f"[{section}]", *lines, junk]))
    try:
        assert tomli.loads(legacy.convert([file], legacy.Options()).toml)["backends"]
    except SettingsError as error:
        assert error.problems


HISTORY_KEYS = ["QDate", "RemoteWallClockTime", "Owner", "RequestCpus", "RequestMemory", "MemoryProvisioned"]


@seeded
@given(
    st.dictionaries(
        st.sampled_from(HISTORY_KEYS) | words, anything | words.map("/Expr({})/".format), max_size=2
    ),
    st.booleans(),
    st.just("") | words,
)
@example({"RequestMemory": r'/Expr("\351")/'}, True, "")
def test_a_job_history(file, changes, as_json, junk):
    ad = {"QDate": 100, "RemoteWallClockTime": 60, **changes}
    file.write_text((json.dumps([ad]) if as_json else "".join(f"{k} = {v}\n" for k, v in ad.items())) + junk)
    try:
        [job, *_] = read_history(file).jobs
    except BadHistory as error:
        assert ";" in str(error)  # the remedy follows it
    else:
        assert 0 < job.seconds < math.inf and job.kind.need.cpus >= 1
