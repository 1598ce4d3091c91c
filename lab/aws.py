"""A stand-in for AWS: moto on loopback, with what the EKS backend needs and moto lacks.

It allows the service only the actions of deploy/eks-iam-policy.json, pages node groups two at a time,
and has instances in its warm pools.
"""

import base64
import io
import json
import logging
import os
import re
import secrets
import threading
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs

import boto3
from moto.core.models import DEFAULT_ACCOUNT_ID
from moto.eks.models import eks_backends
from moto.moto_server.werkzeug_app import DomainDispatcherApplication, create_backend_app
from moto.sts.models import sts_backends
from werkzeug import Request, Response
from werkzeug.serving import make_server

from lab.host import CHECKOUT

REGION = "us-east-1"
KEY = "testing"  # the service's key id, and its secret
POLICY = CHECKOUT / "deploy" / "eks-iam-policy.json"
ROLE = f"arn:aws:iam::{DEFAULT_ACCOUNT_ID}:role/pilots"
DISK_TAG = "k8s.io/cluster-autoscaler/node-template/resources/ephemeral-storage"
_ADMIN_KEY = "administrator"
_EKS_READS = {1: "DescribeCluster", 2: "ListNodegroups", 3: "DescribeNodegroup"}  # by the path's depth


class Aws:
    def __init__(self) -> None:
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._moto = DomainDispatcherApplication(create_backend_app)
        self._server = make_server("127.0.0.1", 0, self._serve, threaded=True)
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        self.url = f"http://127.0.0.1:{self._server.port}"
        self.warm: dict[str, list[str]] = {}  # Auto Scaling group -> its warm instances' states
        self._clients: dict[str, Any] = {}
        self.reset()

    def reset(self) -> None:
        statements = json.loads(POLICY.read_text())["Statement"]
        self.allowed = {action for statement in statements for action in statement["Action"]}
        self.calls: list[tuple[str, str]] = []  # the service's: key id and action

    def close(self) -> None:
        self._server.shutdown()

    def environment(self) -> dict[str, str]:
        """In place of every AWS_ variable, these keep boto3 on loopback and off the host's credentials."""
        return {
            "AWS_ENDPOINT_URL": self.url,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": KEY,
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "no_proxy": "127.0.0.1",
        }

    def admin(self, service: str) -> Any:
        if service not in self._clients:
            session: Any = boto3.Session(_ADMIN_KEY, _ADMIN_KEY, region_name=REGION)
            self._clients[service] = session.client(service, endpoint_url=self.url)
        return self._clients[service]

    def identity(self, key_id: str) -> tuple[str, str] | None:
        """Whose key it is, and its secret."""
        if role := sts_backends[DEFAULT_ACCOUNT_ID]["aws"].get_assumed_role_from_access_key(key_id):
            return role.role_arn, role.secret_access_key
        return (KEY, KEY) if key_id == KEY else None

    def _serve(self, environ: Any, start_response: Any) -> Iterable[bytes]:
        request = Request(environ)
        scope = re.search(r"Credential=([^/]+)/\d+/[^/]+/([^/]+)/", request.headers.get("Authorization", ""))
        if not scope or scope[1] == _ADMIN_KEY:
            return self._moto(environ, start_response)  # type: ignore[no-any-return]
        service, body = scope[2], request.get_data()
        environ["wsgi.input"] = io.BytesIO(body)
        form = {key: values[0] for key, values in parse_qs(body.decode()).items()}
        read = _EKS_READS.get(request.path.count("/") - 1) if request.method == "GET" else None
        action = f"{service}:{form.get('Action') or read}"
        self.calls.append((scope[1], action))
        if action not in self.allowed:
            return _denial(service, action)(environ, start_response)
        if action == "autoscaling:DescribeWarmPool":
            return _warm_pool(self.warm[form["AutoScalingGroupName"]])(environ, start_response)
        if action == "eks:ListNodegroups":
            environ["QUERY_STRING"] = f"maxResults=2&{environ['QUERY_STRING']}"
        return self._moto(environ, start_response)  # type: ignore[no-any-return]


def _denial(service: str, action: str) -> Response:
    text = f"not authorized to perform {action}"
    if service == "eks":
        return Response(json.dumps({"message": text}), 403, {"x-amzn-ErrorType": "AccessDeniedException"})
    code = "UnauthorizedOperation" if service == "ec2" else "AccessDenied"
    error = f"<Error><Code>{code}</Code><Message>{text}</Message></Error>"
    return Response(f"<Response>{f'<Errors>{error}</Errors>' if service == 'ec2' else error}</Response>", 403)


def _warm_pool(states: Sequence[str]) -> Response:
    members = "".join(f"<member><LifecycleState>{state}</LifecycleState></member>" for state in states)
    result = f"<DescribeWarmPoolResult><Instances>{members}</Instances></DescribeWarmPoolResult>"
    return Response(f"<DescribeWarmPoolResponse>{result}</DescribeWarmPoolResponse>")


class EksCluster:
    """A new cluster with a VPC of its own. EKS names `endpoint` as its API server."""

    def __init__(self, aws: Aws, endpoint: str, ca_file: Path) -> None:
        self.aws, self.name = aws, f"cluster-{secrets.token_hex(4)}"
        self._vpc = aws.admin("ec2").create_vpc(CidrBlock="10.0.0.0/16")["Vpc"]["VpcId"]
        self.subnet = self.add_subnet("10.0.0.0/20")
        aws.admin("eks").create_cluster(
            name=self.name, roleArn=ROLE, resourcesVpcConfig={"subnetIds": [self.subnet]}
        )
        # moto makes up an address at amazonaws.com, which no test may try.
        self.record = eks_backends[DEFAULT_ACCOUNT_ID][REGION].clusters[self.name]
        self.record.endpoint = endpoint
        self.record.certificate_authority = {"data": base64.b64encode(ca_file.read_bytes()).decode()}

    def settings(self, namespace: str = "pilots") -> dict[str, Any]:
        return {"type": "eks", "cluster": self.name, "region": REGION, "namespace": namespace}

    def add_subnet(self, block: str) -> str:
        return str(
            self.aws.admin("ec2").create_subnet(VpcId=self._vpc, CidrBlock=block)["Subnet"]["SubnetId"]
        )

    def add_template(self, **data: Any) -> dict[str, str]:
        name = secrets.token_hex(6)
        self.aws.admin("ec2").create_launch_template(LaunchTemplateName=name, LaunchTemplateData=data)
        return {"name": name, "version": "1"}

    def add_group(
        self, name: str, *types: str, most: int = 4, size: int = 0, warm: Sequence[str] = (), **fields: Any
    ) -> None:
        """A managed node group, tagged to scale from zero. `fields` are those of CreateNodegroup.

        But `tags` go on the Auto Scaling group, and `own_tags` on the node group. EKS copies neither.
        """
        fields = {"subnets": [self.subnet], "tags": {DISK_TAG: "17Gi"}, **fields}
        tags = [{"Key": key, "Value": value} for key, value in fields.pop("tags").items()]
        if own_tags := fields.pop("own_tags", None):
            fields["tags"] = own_tags
        scaling = {"minSize": 0, "maxSize": most, "desiredSize": size}
        self.aws.admin("eks").create_nodegroup(
            clusterName=self.name, nodegroupName=name, nodeRole=ROLE, scalingConfig=scaling, **fields
        )
        record = self.record.nodegroups[name]
        record.instance_types = list(types)  # moto fills in a default even beside a template
        auto_name = f"{self.name}-{name}"
        record.resources = {"autoScalingGroups": [{"name": auto_name}]}
        own = self.add_template(InstanceType="t3.medium", ImageId="ami-12c6146b")
        auto = self.aws.admin("autoscaling")
        auto.create_auto_scaling_group(
            AutoScalingGroupName=auto_name,
            LaunchTemplate={"LaunchTemplateName": own["name"], "Version": "1"},
            MinSize=0,
            MaxSize=most,
            DesiredCapacity=size,
            VPCZoneIdentifier=",".join(fields["subnets"]),
            Tags=tags,
        )
        if warm:
            auto.put_warm_pool(AutoScalingGroupName=auto_name, MinSize=len(warm))
            self.aws.warm[auto_name] = list(warm)

    def add_cognito_user(self, username: str, password: str, *, permanent: bool = True) -> dict[str, str]:
        """In a new user pool. Returns its app client's ClientId and ClientSecret."""
        cognito = self.aws.admin("cognito-idp")
        pool = cognito.create_user_pool(PoolName=self.name)["UserPool"]["Id"]
        cognito.admin_create_user(UserPoolId=pool, Username=username, TemporaryPassword=password)
        if permanent:
            cognito.admin_set_user_password(
                UserPoolId=pool, Username=username, Password=password, Permanent=True
            )
        client = cognito.create_user_pool_client(UserPoolId=pool, ClientName="pilots", GenerateSecret=True)
        return dict(client["UserPoolClient"])
