"""`init` and `schema`."""

import json
from typing import Annotated

import typer

from provisioner.cli.common import print_json
from provisioner.config.schema import json_schema

_STARTER = """\
# Settings for pilot-provisioner. `provisioner check` tests them; docs/settings.md has every key.

[service]
name = {name}  # marks this provisioner's pilots
listen = {listen}  # status page and metrics

[pool]
collectors = [{collector}]
# token_file = "read.token"   # READ scope; without it, this host's HTCondor credentials are used
# job_filter = 'ProjectName isnt undefined'

[pilot]
image = {image}  # built from images/pilot

[backends.cluster]
type = "kubernetes"
# kubeconfig = "kubeconfig"   # default: in-cluster, then KUBECONFIG, then ~/.kube/config
namespace = {namespace}
token_secret = "pilot-token"  # a Secret whose key "token" lets pilots join the pool
quota = {{ pilots = 20 }}
"""


def init(
    collector: Annotated[str, typer.Option(help="The pool's central manager.")] = "cm.example.org",
    namespace: Annotated[str, typer.Option(help="Where pilots run.")] = "pilots",
    image: Annotated[str, typer.Option(help="The pilot image.")] = "registry.example.org/pilot:1",
    name: Annotated[str, typer.Option(help="Marks this service's pilots.")] = "default",
    listen: Annotated[str, typer.Option(help="The address of the status page.")] = "127.0.0.1:9410",
) -> None:
    """Print starter settings."""
    values = {"collector": collector, "namespace": namespace, "image": image, "name": name, "listen": listen}
    print(
        _STARTER.format(**{key: json.dumps(text, ensure_ascii=False) for key, text in values.items()}), end=""
    )


def schema() -> None:
    """Print a JSON Schema of the settings, for editors."""
    print_json(json_schema())
