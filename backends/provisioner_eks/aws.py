"""Calls to AWS, with errors that an operator can act on. They block: make them through `Cached`."""

import base64
import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import boto3
import botocore.session
from botocore import UNSIGNED
from botocore.config import Config
from botocore.credentials import (
    AssumeRoleCredentialFetcher,
    CredentialProvider,
    CredentialResolver,
    DeferredRefreshableCredentials,
)
from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError

from provisioner.backend import BackendError
from provisioner_eks.settings import EksSettings
from provisioner_kubernetes.api import Json

_DENIED = ("AccessDenied", "UnauthorizedOperation")
_BAD_KEYS = ("ExpiredToken", "RequestExpired", "InvalidClientTokenId", "UnrecognizedClient", "AuthFailure")

logging.getLogger("botocore").setLevel(logging.ERROR)  # below this level it can log passwords and tokens


class AwsError(BackendError):
    def __init__(self, text: str, code: str = "") -> None:
        super().__init__(text)
        self.denied, self.not_found = code.startswith(_DENIED), "NotFound" in code


class _AssumedRole(CredentialProvider):
    """botocore assumes the role at the first call, and again before its keys expire."""

    METHOD = "assume-role"

    def __init__(self, source: Any, role_arn: str, config: Config) -> None:
        if not (keys := source.get_credentials()):
            raise NoCredentialsError
        self._fetcher = AssumeRoleCredentialFetcher(
            partial(source.client, config=config), keys, role_arn, {"RoleSessionName": "pilot-provisioner"}
        )

    def load(self) -> Any:
        return DeferredRefreshableCredentials(self._fetcher.fetch_credentials, self.METHOD)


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
        self._clients: dict[str, Any] = {}

    def call(self, service: str, operation: str, **parameters: object) -> Json:
        with self._translate_errors(service, operation):
            reply: Json = getattr(self._client(service), operation)(**parameters)
            return reply

    def call_paged(self, service: str, operation: str, **parameters: object) -> Json:
        with self._translate_errors(service, operation):
            pages = self._client(service).get_paginator(operation).paginate(**parameters)
            reply: Json = pages.build_full_result()
            return reply

    def cognito_sign_in(self, region: str, **parameters: object) -> Json:
        """Needs no IAM credentials, so it does not search for any."""
        with self._translate_errors("cognito-idp", "initiate_auth"):
            config = self._config.merge(Config(signature_version=UNSIGNED))
            return dict(
                boto3.Session().client("cognito-idp", region, config=config).initiate_auth(**parameters)
            )

    def cluster_token(self) -> str:
        """A signed request for our own identity, which the cluster passes on to STS."""
        with self._translate_errors("sts", "get_caller_identity"):
            url = self._client("sts").generate_presigned_url(
                "get_caller_identity", ExpiresIn=60, HttpMethod="GET"
            )
        return "k8s-aws-v1." + base64.urlsafe_b64encode(url.encode()).decode().rstrip("=")

    def reload_credentials(self) -> None:
        """botocore reads a credentials file only once, and it may have new keys by now."""
        self._session = None

    def _name_cluster(self, request: Any, **_: object) -> None:
        request.headers["x-k8s-aws-id"] = self._settings.cluster

    def _client(self, service: str) -> Any:
        if not self._lock.acquire(timeout=self._settings.timeout):
            raise AwsError("the search for AWS credentials has not finished; does their helper hang?")
        try:
            if not (session := self._session):
                session = self._session = self._new_session()
                self._clients = {}
            if service not in self._clients:
                client = session.client(service, config=self._config)
                client.meta.events.register("before-sign.sts.GetCallerIdentity", self._name_cluster)
                self._clients[service] = client
            return self._clients[service]
        finally:
            self._lock.release()

    def _new_session(self) -> boto3.Session:
        settings = self._settings
        source = boto3.Session(profile_name=settings.aws_profile, region_name=settings.region)
        if not settings.role_arn:
            return source
        role, session = _AssumedRole(source, settings.role_arn, self._config), botocore.session.Session()
        session.register_component("credential_provider", CredentialResolver([role]))
        return boto3.Session(
            botocore_session=session, profile_name=settings.aws_profile, region_name=settings.region
        )

    @contextmanager
    def _translate_errors(self, service: str, operation: str) -> Iterator[None]:
        action = f"{service}:{operation.title().replace('_', '')}"
        try:
            yield
        except NoCredentialsError:
            self.reload_credentials()
            raise AwsError(
                "there are no AWS credentials; give the service a role, or set `aws_profile`"
            ) from None
        except ClientError as error:
            code, message = (str(error.response.get("Error", {}).get(key, "")) for key in ("Code", "Message"))
            if code.startswith(_BAD_KEYS):
                self.reload_credentials()
            if error.operation_name == "AssumeRole":
                action = "sts:AssumeRole"
            # The later lines of an error about a signature quote the request, with its session token.
            first_line = message.strip().partition("\n")[0][:400]
            raise AwsError(f"{action} failed: {code}: {first_line}", code) from None
        except BotoCoreError as error:
            raise AwsError(f"{action} failed: {error}") from None
