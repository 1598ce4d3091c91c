"""Finds the cluster's API server, and signs in to it with IAM or through Cognito."""

import base64
import hmac
import math
import ssl
import time
from functools import lru_cache

from provisioner.backend import BackendError, Deadline, read_secret
from provisioner_eks.aws import Aws, AwsError
from provisioner_eks.cached import Cached, Entry
from provisioner_eks.settings import Cognito, EksSettings
from provisioner_kubernetes.api import Json
from provisioner_kubernetes.credentials import RENEW_REFUSED_AFTER, Access, CredentialsError

# A token is good for 15 minutes, but the temporary keys that sign it may have only 10 left.
IAM_RENEW_AFTER, IAM_USABLE_FOR = 300, 540
SERVER_FRESH_FOR = 3600
RELOAD_KEYS_EVERY = 60  # at most, while the API server refuses our tokens


def describe_cluster(aws: Aws, settings: EksSettings) -> Json:
    try:
        cluster: Json = aws.call("eks", "describe_cluster", name=settings.cluster)["cluster"]
    except AwsError as error:
        if not error.not_found:
            raise
        raise AwsError(
            f"there is no cluster {settings.cluster} in {settings.region}; correct `cluster` or `region`"
        ) from None
    return cluster


@lru_cache(maxsize=16)  # connections are kept for as long as the context is the same object
def _tls_context(certificates: str) -> ssl.SSLContext:
    tls = ssl.create_default_context(cadata=certificates)
    tls.verify_flags &= ~ssl.VERIFY_X509_STRICT  # the CAs of older clusters fail it
    return tls


class EksCredentials:
    def __init__(self, aws: Aws, settings: EksSettings) -> None:
        self._aws, self._settings = aws, settings
        self._server = Cached("the cluster's address", self._find_server, settings.timeout)
        self._token = Cached("a token", self._sign_in, settings.timeout)
        self._reloaded_at = -math.inf

    def access(self, refused: Access | None = None) -> Access:
        with Deadline(self._settings.timeout):
            try:
                access = self._current()
                if refused == access:
                    self._reload_keys()
                    # Signing is cheap, but gives the same token within one second.
                    self._token.discard(older_than=RENEW_REFUSED_AFTER if self._settings.cognito else 1)
                    return self._current()
                return access
            except BackendError as error:
                raise CredentialsError(str(error)) from None

    def _reload_keys(self) -> None:
        """Signing does not call AWS, so only the API server can tell us that the keys were replaced."""
        if time.monotonic() - self._reloaded_at > RELOAD_KEYS_EVERY:
            self._reloaded_at = time.monotonic()
            self._aws.reload_credentials()

    def _current(self) -> Access:
        return Access(*self._server.get(), f"Bearer {self._token.get()}")

    def _find_server(self) -> Entry[tuple[str, ssl.SSLContext]]:
        settings = self._settings
        cluster = {} if settings.endpoint and settings.ca_file else describe_cluster(self._aws, settings)
        endpoint = settings.endpoint or cluster.get("endpoint")
        encoded = cluster.get("certificateAuthority", {}).get("data")
        if not (endpoint and (encoded or settings.ca_file)):
            raise AwsError(f"cluster {settings.cluster} is {cluster.get('status')}; wait until it is ACTIVE")
        try:
            pem = read_secret(settings.ca_file) if settings.ca_file else base64.b64decode(encoded).decode()
            tls = _tls_context(pem)
        except (ssl.SSLError, ValueError, TypeError):
            source = settings.ca_file or "the cluster's certificate authority"
            raise AwsError(f"{source} is not a PEM certificate; set `ca_file` to one") from None
        return Entry((endpoint.rstrip("/"), tls), SERVER_FRESH_FOR, math.inf)

    def _sign_in(self) -> Entry[str]:
        if cognito := self._settings.cognito:
            return self._id_token(cognito)
        return Entry(self._aws.cluster_token(), IAM_RENEW_AFTER, IAM_USABLE_FOR)

    def _id_token(self, cognito: Cognito) -> Entry[str]:
        flow, parameters = "USER_PASSWORD_AUTH", {}
        if cognito.password_file:
            parameters = {"USERNAME": cognito.username, "PASSWORD": read_secret(cognito.password_file)}
        if cognito.refresh_token_file:
            flow = "REFRESH_TOKEN_AUTH"
            parameters = {"REFRESH_TOKEN": read_secret(cognito.refresh_token_file)}
        if cognito.client_secret_file:
            key, message = read_secret(cognito.client_secret_file), cognito.username + cognito.client_id
            digest = hmac.digest(key.encode(), message.encode(), "sha256")
            parameters["SECRET_HASH"] = base64.b64encode(digest).decode()
        region = cognito.region or self._settings.region
        reply = self._aws.cognito_sign_in(
            region, AuthFlow=flow, ClientId=cognito.client_id, AuthParameters=parameters
        )
        if not (result := reply.get("AuthenticationResult")):
            raise AwsError(
                f"Cognito asks {cognito.username} for {reply.get('ChallengeName')}; give the user a permanent"
                " password and no second factor, or set `refresh_token_file`"
            )
        return Entry(result["IdToken"], result["ExpiresIn"] / 2, result["ExpiresIn"] * 0.9)
