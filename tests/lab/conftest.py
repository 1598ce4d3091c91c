"""Fixtures for tests on the lab. Each test has its own pool and namespace; see docs/lab.md."""

import pytest

from lab import images, node
from lab.sandbox import Sandbox

REPORTED = pytest.StashKey[bool]()  # of a test's failed subtests, only the first prints the lab's state
LONG = ("test_upgrade.py", "test_usage.py", "test_spillover.py", "test_sessions.py")


def pytest_configure(config):
    config.addinivalue_line("markers", "htcondor(**settings): HTCondor settings for `pool`")


def pytest_collection_modifyitems(items):
    """Long tests go first. At the end of a parallel run, they would leave the other workers idle."""
    items.sort(key=lambda item: item.path.name not in LONG)


@pytest.fixture
def sandbox():
    if not node.in_network():
        pytest.fail("run lab tests in the lab: python -m lab run pytest tests/lab", pytrace=False)
    sandbox = Sandbox()
    yield sandbox
    sandbox.close()


@pytest.fixture
def pool(sandbox, request):
    marker = request.node.get_closest_marker("htcondor")
    return sandbox.pool(marker.kwargs if marker else None)


@pytest.fixture
def namespace(sandbox, pool):
    return sandbox.namespace(pool)


@pytest.fixture
def service(sandbox, pool, namespace):
    """Not yet started: `service.configure({...}).start()`. Its pilots stay, however late their jobs come."""
    service = sandbox.service(pool, namespace)
    service.settings["pilot"] |= {"idle_timeout": "10m"}
    return service


@pytest.fixture
def pilot_image(sandbox):
    return images.PILOT.load()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    sandbox = getattr(item, "funcargs", {}).get("sandbox")
    if report.failed and sandbox and call.when == "call" and REPORTED not in item.stash:
        item.stash[REPORTED] = True
        try:
            report.sections.append(("the lab", sandbox.report()))
        except Exception as error:  # it must not hide the test's own failure
            report.sections.append(("the lab", f"no report: {error!r}"))
    return report
