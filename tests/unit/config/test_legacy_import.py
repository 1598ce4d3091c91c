"""`import-config`: the meaning of each key, and files as people save them."""

import re
import subprocess
import sys
import textwrap

import pytest
import tomli
import yaml
from hypothesis import example, given, settings
from hypothesis import strategies as st

from paths import ROOT
from provisioner.config.legacy import Options, convert
from provisioner.config.legacy.ini import KEYS
from provisioner.config.legacy.output import Output
from provisioner.config.loading import SettingsError, validate

SAMPLES = ROOT / "tests/samples/legacy"
SITE = (SAMPLES / "site.conf").read_text()
OPTIONS = Options("cm.example.org", "osg")
BASE = "[DEFAULT]\nforce_k8s_namespace_matching=no\n[k8s]\n"
NAMES = "envs_dict=GLIDEIN_Site:A,GLIDEIN_ResourceName:B"
OSG = BASE + "k8s_image=example/osgvo-wn\n" + NAMES
STOCK = BASE + "k8s_image=example/ospool-ep:25\n" + NAMES


@pytest.fixture
def imported(tmp_path):
    def run(text, options=OPTIONS, encoding="utf-8"):
        (tmp_path / "old.conf").write_bytes(text.encode(encoding))
        return convert([tmp_path / "old.conf"], options)

    return run


def value(result, path):
    assert not result.problems
    found = tomli.loads(result.toml)
    for key in path.replace("k8s", "backends.k8s", 1).split("."):
        found = found.get(key)
    return found


def command(*arguments):
    line = [sys.executable, "-m", "provisioner", *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, check=False)


def test_the_command_gives_settings_for_the_pod_that_the_file_meant(tmp_path):
    options = (
        "--collector",
        "a.example.org,b.example.org",
        "--namespace",
        "osg",
        "--cvmfs-mounts",
        "stash,xenon",
    )
    done = command("import-config", SAMPLES / "site.conf", *options, "--query-insecure")
    assert done.returncode == 0
    assert all(line.startswith("note: ") for line in done.stderr.splitlines())
    for change in ("was for each pod size", "withdrawn", "k8s_job_ttl has no equivalent", '"ospool"'):
        assert change in done.stderr
    assert tomli.loads(done.stdout)["pool"] == {
        "collectors": ["a.example.org", "b.example.org"],
        "authentication": "optional",
        "schedds": r"(ap.*\.example\.org)|(ap1@lab)",
        "job_filter": "(!isUndefined(ProjectName))&&(RequestMemory<=65536)",
    }
    (tmp_path / "new.toml").write_text(done.stdout)
    job = yaml.safe_load(command("render", "-c", tmp_path / "new.toml", "--gpus", "1").stdout)
    spec = job["spec"]["template"]["spec"]
    assert (job["metadata"]["namespace"], spec["priorityClassName"]) == ("osg", "backfill-gpu")
    assert spec["volumes"][0]["secret"]["secretName"] == "prp-htcondor-wn-secret"
    [container] = spec["containers"]
    assert container["volumeMounts"][0]["mountPath"] == "/etc/condor/tokens.d/prp-wn.token"
    repositories = "config-osg.{0},oasis.{0},stash.osgstorage.org,xenon.{0}".format("opensciencegrid.org")
    assert {
        "GLIDEIN_Site": "Campus",
        "GLIDEIN_ResourceName": "Campus-K8s",
        "OSG_SQUID_LOCATION": "squid:3128",
        "OSG_PROJECT_NAME": "Physics",
        "ACCEPT_JOBS_FOR_HOURS": "48",
        "ACCEPT_IDLE_MINUTES": "10",
        "POOL": "ospool",
        "K8S_PROVISIONER_NAME": "campus-wn",
        "K8S_DOMAIN": "cluster.example.org",
        "FORCE_K8SNAMESPACE_MATCHING": "no",
        "CVMFS_REPOS": repositories,
    }.items() <= {each["name"]: each.get("value") for each in container["env"]}.items()


def test_a_value_that_does_not_load_is_named_and_the_rest_is_kept(tmp_path):
    (tmp_path / "old.conf").write_text(SITE.replace("65536)", "65536"))
    done = command("import-config", tmp_path / "old.conf")
    assert done.returncode == 2
    assert re.search(r"^error: \[pool\] job_filter: .* check its brackets", done.stderr, re.MULTILINE)
    assert tomli.loads(done.stdout)["service"]["name"] == "campus-wn"


@pytest.mark.parametrize(
    ("text", "path", "expected"),
    [
        (BASE, "service.name", "osg-wn"),
        (BASE, "k8s.quota", {"pilots": 1000, "pilots_per_group": 1000}),
        (BASE, "k8s.resources", {"smarter-devices/fuse": "1"}),
        (BASE, "k8s.cpu_request_fraction", 0.75),
        (BASE, "k8s.volumes", [{"pvc": "cvmfs", "mount_path": "/cvmfs", "propagation": "HostToContainer"}]),
        (BASE + "request_fuse=no", "k8s.resources", None),
        (BASE + "request_fuse=false", "k8s.resources", {"smarter-devices/fuse": "1"}),
        (BASE + "use_large_limit=true", "k8s.cpu_request_fraction", None),
        (BASE + "storage_mbs=", "k8s.disk_headroom", None),
        (BASE + "tolerations_list=", "k8s.tolerations", None),
        (BASE + "max_pods_per_cluster=0", "k8s.paused", True),
        (BASE + "labels_dict=k8s-app:other", "k8s.inherit", {"app_name": "other"}),
        (BASE + "priority_class_cpu=low", "k8s.flavors.cpu.priority_class", "low"),
        (BASE + "envs_dict=A:x&amp;amp;y&amp;colon;&colon;&comma;", "k8s.env.A", "x&y&colon;:,"),
        (BASE + "envs_dict=A:1,A:http://b:1/ #c,", "k8s.env.A", "http://b:1/ #c"),
        (BASE + "envs_dict=A:,\n  B:2", "k8s.env.A", ""),
        (BASE + "tag=7\nenvs_dict=A:%(tag)s%% 5%", "k8s.env.A", "7% 5%"),
        (
            BASE + "pvc_volumes_dict=mine: #!/cvmfs",
            "k8s.volumes",
            [{"pvc": "mine", "mount_path": "/cvmfs", "read_only": True, "propagation": "HostToContainer"}],
        ),
        (
            BASE + "trial_pods=3\nbackoff_time=60\nbackoff_max_time=0",
            "scaling",
            {"trial_pilots": 3, "first_pause": "60s"},
        ),
        (BASE + "sleep_time=5", "service.poll_interval", None),
        ("[DEFAULT]\nsleep_time=5", "service.poll_interval", "5s"),
        ("[DEFAULT]\napp_name=a", "pool.job_filter", 'regexp(RequestK8SNamespace, "osg")'),
        ("[DEFAULT]\napp_name=a", "pilot.start", 'regexp(TARGET.RequestK8SNamespace, "osg")'),
        ("[DEFAULT]\nk8s_image=a:ospool", "pilot.prp_match_namespace", True),
        (BASE + "condor_host=inside:9618", "pilot.collectors", ["inside:9618"]),
        (BASE + "envs_dict=STARTD_NOCLAIM_SHUTDOWN:90", "pilot.idle_timeout", "90s"),
        (OSG + ",STARTD_NOCLAIM_SHUTDOWN:90", "pilot.idle_timeout", "20m"),
        (OSG + ",RETIREMENT_HOURS:2", "pilot.retirement", "2h"),
        (OSG, "pilot.containers", "required"),
        (OSG + ",ITB:True", "pilot.osg_pool", "itb-ospool"),
        (OSG + ",ENABLE_REMOTE_SYSLOG:0", "pilot.osg_remote_syslog", False),
        (OSG + ",POOL:cm.other.org", "pilot.osg_pool", None),
        (OSG, "pilot.osg_pool", "ospool"),
        (BASE + NAMES, "pilot.profile", "native"),
        (BASE + "k8s_image=example/wn\n" + NAMES + ",POOL:ospool", "pilot.osg_pool", "ospool"),
        (STOCK, "pilot.profile", "osg"),
        (STOCK + ",CONDOR_HOST:cm.other.org", "pilot.osg_pool", None),
        (STOCK + ",CONDOR_HOST:cm.other.org", "pilot.collectors", ["cm.other.org"]),
        (BASE + "labels_dict=team:x,\n  namespace:foo", "k8s.labels.namespace", "foo"),
        (OSG + ",POOL:cm.other.org", "pilot.collectors", ["cm.other.org"]),
        (OSG + ",POOL:a.b,CCB_RANGE_LOW:9700,CCB_RANGE_HIGH:9710", "pilot.ccb_port_range", [9700, 9710]),
        (OSG + ",CVMFSEXEC_REPOS:a.org&comma;b.org", "pilot.cvmfs_repositories", ["a.org", "b.org"]),
        (OSG + ",GLIDEIN_Start_Extra:A||B\nadditional_requirements=C", "pilot.start", "(C) && (A||B)"),
        (OSG.replace("[k8s]", "apptainer=no\n[k8s]"), "pilot.containers", "off"),
        (OSG.replace("[k8s]", "apptainer=no\n[k8s]"), "pool.job_filter", "SingularityImage is undefined"),
        (OSG.replace("[k8s]", "apptainer=yes\n[k8s]"), "pool.job_filter", "SingularityImage isnt undefined"),
        (
            BASE + '[HTCondor]\nadditional_requirements=A is \\\nundefined && \\ \n  B=="x #y"',
            "pool.job_filter",
            'A is undefined && B=="x #y"',
        ),
        (BASE + "[htcondor]\nadditional_requirements=A==\u201cx\u201d", "pool.job_filter", 'A=="x"'),
        (
            BASE + "[htcondor]\nschedd_whitelist_regexp=(a\\.b)| \\\n (c)|\n  (d)",
            "pool.schedds",
            r"(a\.b)|(c)|(d)",
        ),
    ],
)
def test_meanings(imported, text, path, expected):
    assert value(imported(text), path) == expected


@pytest.mark.parametrize(
    ("section", "expected"),
    [("DEFAULT", ("A", "A", None)), ("k8s", (None, "A", None)), ("htcondor", ("A", None, False))],
)
def test_a_requirement_applies_to_the_side_that_its_section_says(imported, section, expected):
    result = imported(
        (BASE + "[htcondor]\n").replace(f"[{section}]", f"[{section}]\nadditional_requirements=A")
    )
    paths = ("pool.job_filter", "pilot.start", "pilot.start_includes_job_filter")
    assert tuple(value(result, path) for path in paths) == expected


@pytest.mark.parametrize("section", KEYS)
def test_no_key_is_dropped_without_a_note(imported, section):
    base = (
        f"[DEFAULT]\nk8s_image=a:ospool\n[{section}]\n"
        if section != "DEFAULT"
        else "[k8s]\napp_name=a\n[DEFAULT]\n"
    )
    plain = imported(base, Options())
    for key in KEYS[section].split():
        switch = key in ("request_fuse", "use_large_limit", "force_k8s_namespace_matching")
        result = imported(
            f"{base}{key}={'a:/b' if key.endswith('_dict') else 'no' if switch else 7}", Options()
        )
        news = set(result.notes) - set(plain.notes)
        assert result.toml != plain.toml or any(key in note for note in news), key
        assert not any("provisioner ignored it" in note for note in news), key


@pytest.mark.parametrize(
    ("text", "note"),
    [
        ("[DEFAULT]\napp_name=a\nsleep_tim=9", "did you mean sleep_time?"),
        (BASE + "schedd_whitelist_regexp=a", "it belongs in [htcondor]"),
        (BASE + "[kubernetes]\npriority_class=a", "[kubernetes] priority_class: left out"),
        (BASE + "[HTCondor]\n", "provisioner ignored the whole section"),
        (BASE + "request_fuse=False", "reads 'False' as yes"),
        (BASE + "resources_dict=memory:4Gi", "memory is left out"),
        (BASE + "envs_dict=NUM_CPUS:4", "NUM_CPUS is left out"),
        (OSG + "\ncondor_host=other", "condor_host is left out"),
        (BASE + "app_name=", "the default, osg-wn"),
        (BASE + "backoff_unclaimed_exits=2", "has no equivalent"),
        (BASE + "backoff_time=7200", "pauses grew to 8 h"),
        (STOCK + ",ENABLE_REMOTE_SYSLOG:yes", "ENABLE_REMOTE_SYSLOG is left out"),
        (OSG + ",SINGULARITY_DISABLE_PID_NAMESPACES:0", "SINGULARITY_DISABLE_PID_NAMESPACES is left out"),
        (
            OSG + ",USE_SINGULARITY:no,OSG_DEFAULT_CONTAINER_CVMFS:0",
            "OSG_DEFAULT_CONTAINER_CVMFS is left out",
        ),
    ],
)
def test_notes(imported, text, note):
    assert any(note in line for line in imported(text).notes)


def test_tokens_are_not_printed(imported):
    assert "hunter2" not in repr(imported(BASE + "envs_dict=TOKEN:hunter2,OTHER:eyJa.hunter2.c"))
    with pytest.raises(SettingsError) as raised:
        imported(BASE + "envs_dict=A:b,hunter2")
    assert "hunter2" not in str(raised.value)


def test_what_is_left_to_fill_in_is_listed_and_marked_and_the_settings_load(imported):
    def to_do(text):
        result = imported(text, Options())
        assert not result.problems
        assert result.toml.count("# TO DO") == len(result.to_do)
        return [line.partition(":")[0].split()[1] for line in result.to_do]

    assert to_do(SITE) == ["collectors"]
    assert to_do("[k8s]\ncondor_host=a\nk8s_image=a:ospool") == ["job_filter", "attributes"]
    assert to_do((SAMPLES / "lancium.conf").read_text()) == [
        "collectors",
        "image",
        "url",
        "api_key_file",
        "token_file",
    ]


@pytest.mark.parametrize(
    ("text", "remedy"),
    [
        ("k8s_image=example/wn\n" + NAMES, "add POOL:ospool"),
        ("k8s_image=example/wn\n" + NAMES + ",ITB:1", "add POOL:itb-ospool"),
        ("k8s_image=example/wn\nenvs_dict=POOL:prod-ospool", "--profile prp"),
    ],
)
def test_pilots_never_leave_osgs_pool_unless_the_operator_says_so(tmp_path, text, remedy, imported):
    result = imported(BASE + text)
    [error] = result.problems
    assert remedy in error
    document = tomli.loads(result.toml)
    with pytest.raises(SettingsError, match="osg_pool"):
        validate(document, tmp_path / "new.toml")
    del document["pilot"]["osg_pool"]
    assert validate(document, tmp_path / "new.toml").pool.collectors == ["cm.example.org"]


def test_lancium():
    result = convert([SAMPLES / "lancium.conf"], OPTIONS)
    assert (value(result, "pilot.lifetime"), value(result, "pilot.containers")) == ("36h", "auto")
    assert value(result, "pilot.attributes") == {"GLIDEIN_Site": "Cloud"}
    shapes = value(result, "backends.lancium.flavors.gpu.shapes")
    assert [(each["cpus"], each["memory"], each["gpus"]) for each in shapes] == [
        (12, "24Gi", 4),
        (48, "96Gi", 16),
    ]
    assert any("COLOUR is left out" in note for note in result.notes)


def test_files_that_were_joined_or_pasted_may_have_zero_width_spaces(imported):
    text = "\ufeff" + SITE.replace("[k8s]", "\ufeff[k8s]").replace("app_name", "app\u200b_name")
    assert imported(text, encoding="utf-8-sig").toml == imported(SITE).toml


def test_a_comment_stands_above_its_key(imported):
    assert "\n# schedd_whitelist_regexp.\nschedds = '(ap.*\\.example" in imported(SITE).toml


def test_a_later_file_wins(tmp_path):
    (tmp_path / "pod.conf").write_text("[DEFAULT]\ncondor_host=cm\nnamespace=ns\napp_name=early\n")
    result = convert([tmp_path / "pod.conf", SAMPLES / "site.conf"], Options())
    assert [value(result, path) for path in ("pool.collectors", "k8s.namespace", "service.name")] == [
        ["cm"],
        "ns",
        "campus-wn",
    ]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (SITE.replace("\n", "\r\n"), "utf-8-sig"),
        (SITE.replace("\n", "\r"), "utf-16"),
        (SITE.replace("\n", " \t\u00a0\n").rstrip(), "utf-8"),
        (textwrap.indent(SITE, "    "), "utf-8"),
        (re.sub(r"(?m)^(\w+)=", lambda key: f"  {key[1].upper()} : ", SITE), "utf-8"),
        (re.sub(r"(?m)^\[(\w+)\]", lambda name: f" [ {name[1].title()} ] # x", SITE), "utf-8"),
        (re.sub(r"(?m)^\w+_dict=.*", lambda line: re.sub("[:,|]", r" \g<0> ", line[0]) + ",", SITE), "utf-8"),
        (SITE.replace(",", ",\n\t"), "utf-8"),
        (SITE.replace(",", ",\\\n"), "utf-8"),
        (re.sub(r"(?m)^(\w+)=(.*)", r'\1="\2"', SITE).replace('"backfill"', "'backfill' ; low"), "utf-8"),
    ],
    ids=[
        "bom-crlf",
        "utf-16",
        "trailing",
        "indented",
        "key-case",
        "section-case",
        "spaces",
        "lines",
        "backslashes",
        "quotes",
    ],
)
def test_files_as_people_save_them_read_like_clean_ones(imported, text, encoding):
    assert imported(text, encoding=encoding).toml == imported(SITE).toml


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "none of the legacy provisioner's keys"),
        ("app_name=a", "line 1 is in no section"),
        ("[k8s]\nlabels_dict=a:b,\\\nc:d\noops", "line 4 is not key=value"),
        ("[k8s]\napp_name=a\nAPP_NAME=b", "line 3: app_name appears twice"),
        ("[k8s]\n[K8S]", r"line 2: \[k8s\] appears twice"),
        ("[k8s]\napp_name=a\n[lancium]", "both"),
        ("[k8s]\nstorage_mbs=20G", "storage_mbs: '20G' is not a whole number"),
        ("[k8s]\nenvs_dict=A:1\n  B:2", "add a comma"),
        ("[k8s]\napp_name=%(nothing)s", "names no key"),
        ("[k8s]\napp_name=%(app_name)s", "refers to itself"),
        (
            "[k8s]\napp_name=%(a0)s\na8=x\n" + "".join(f"a{n}={f'%(a{n + 1})s' * 99}\n" for n in range(8)),
            "limit",
        ),
        ("apiVersion: v1\nkind: ConfigMap", "kubectl get configmap"),
        ("[k8s]\n# é", "not UTF-8 on line 2"),
        (OSG + ",POOL:elsewhere", "POOL must be"),
    ],
    ids=lambda text: text[:24],
)
def test_errors_name_the_cause(imported, text, message):
    with pytest.raises(SettingsError, match=message):
        imported(text, encoding="latin-1")


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.text(), st.text(), st.text())
@example("\x1b\x7f\n", "\x1b\x7f\0\r\u202e", "\x1b\n")
@example("", "'\"\\", "")
def test_any_text_stays_text(key, text, comment):
    out = Output()
    out.put("t", key, [{key: text}], comment)
    assert tomli.loads(out.text()) == {"t": {key: [{key: text}]}}
