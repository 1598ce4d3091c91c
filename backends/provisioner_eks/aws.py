"""Calls to AWS, with errors that an operator can act on. They block: make them through `Cached`."""

import base64
import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import boto3
from botocore import UNSIGNED
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError

from provisioner.backend import BackendError
from provisioner_eks.settings import EksSettings
from provisioner_kubernetes.api import Json

SESSION_SECONDS = 1800  # half the life of an assumed role's keys
_DENIED = ("AccessDenied", "UnauthorizedOperation")
_BAD_KEYS = ("ExpiredToken", "RequestExpired", "InvalidClientTokenId", "UnrecognizedClient", "AuthFailure")

logging.getLogger("botocore").setLevel(logging.WARNING)  # at DEBUG it logs passwords and tokens


class AwsError(BackendError):
    def __init__(self, text: str, code: str = "") -> None:
        super().__init__(text)
        self.denied, self.not_found = code.startswith(_DENIED), "NotFound" in code


class Aws:
    def __init__(self, settings: EksSettings) -> None:
        self._settings = settings
        self._config = Config(
            connect_timeout=min(5, settings.timeout),
            read_timeout=settings.timeout,
            retries={"mode": "standard", "total_max_attempts": 3},
        )
        self._lock = threading.Lock()  # a session is not safe for threads, though its clients are
        self._session: Any = None
        self._ends = 0.0
        self._keys: dict[str, str] = {}
        self._clients: dict[str, Any] = {}

    def call(self, service: str, operation: str, **parameters: object) -> Json:
        with self._explained(service, operation):
            reply: Json = getattr(self._client(service), operation)(**parameters)
            return reply

    def call_paged(self, service: str, operation: str, **parameters: object) -> Json:
        with self._explained(service, operation):
            pages = self._client(service).get_paginator(operation).paginate(**parameters)
            reply: Json = pages.build_full_result()
            return reply

    def cognito_sign_in(self, region: str, **parameters: object) -> Json:
        """Needs no IAM credentials, so none are looked for."""
        with self._explained("cognito-idp", "initiate_auth"):
            config = self._config.merge(Config(signature_version=UNSIGNED))
            return dict(
                boto3.Session().client("cognito-idp", region, config=config).initiate_auth(**parameters)
            )

    def cluster_token(self) -> str:
        """A signed request for our own identity, which the cluster passes on to STS."""
        with self._explained("sts", "get_caller_identity"):
            url = self._client("sts").generate_presigned_url(
                "get_caller_identity", ExpiresIn=60, HttpMethod="GET"
            )
        return "k8s-aws-v1." + base64.urlsafe_b64encode(url.encode()).decode().rstrip("=")

    def _name_cluster(self, request: Any, **_: object) -> None:
        request.headers["x-k8s-aws-id"] = self._settings.cluster

    def _client(self, service: str) -> Any:
        if not self._lock.acquire(timeout=self._settings.timeout):
            raise AwsError("the AWS credentials are still being looked for; does their helper hang?")
        try:
            if time.time() >= self._ends:
                self._start_session()
            if service not in self._clients:
                client = self._session.client(service, config=self._config, **self._keys)
                client.meta.events.register("before-sign.sts.GetCallerIdentity", self._name_cluster)
                self._clients[service] = client
            return self._clients[service]
        finally:
            self._lock.release()

    def _start_session(self) -> None:
        settings = self._settings
        self._session = boto3.Session(profile_name=settings.aws_profile, region_name=settings.region)
        self._clients, self._keys = {}, {}
        if settings.role_arn:
            with self._explained("sts", "assume_role"):
                sts = self._session.client("sts", config=self._config)
                keys = sts.assume_role(RoleArn=settings.role_arn, RoleSessionName="pilot-provisioner")
            self._keys = {
                "aws_access_key_id": keys["Credentials"]["AccessKeyId"],
                "aws_secret_access_key": keys["Credentials"]["SecretAccessKey"],
                "aws_session_token": keys["Credentials"]["SessionToken"],
            }
        self._ends = time.time() + SESSION_SECONDS

    @contextmanager
    def _explained(self, service: str, operation: str) -> Iterator[None]:
        action = f"{service}:{operation.title().replace('_', '')}"
        try:
            yield
        except NoCredentialsError:
            self._ends = 0
            raise AwsError(
                "there are no AWS credentials; give the service a role, or set `aws_profile`"
            ) from None
        except ClientError as error:
            code, message = (str(error.response.get("Error", {}).get(key, "")) for key in ("Code", "Message"))
            if code.startswith(_BAD_KEYS):
                self._ends = 0  # the credentials file may have new ones by now
            # A complaint about a signature goes on to quote the request, session token and all.
            first_line = message.strip().partition("\n")[0][:400]
            raise AwsError(f"{action} failed: {code}: {first_line}", code) from None
        except BotoCoreError as error:
            raise AwsError(f"{action} failed: {error}") from None
