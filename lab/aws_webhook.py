"""What EKS does with a bearer token, as a webhook for the lab's API server.

Signatures are worked out here from the definition of SigV4, not by the library that made them.
"""

import base64
import gzip
import hashlib
import hmac
import json
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from importlib.resources import files
from typing import Any
from urllib.parse import parse_qsl, quote, urlsplit

from joserfc import jwt
from joserfc.errors import JoseError
from joserfc.jwk import KeySet
from werkzeug import Request, Response
from werkzeug.serving import make_server

from lab import host, node
from lab.aws import EksCluster

PREFIX = "k8s-aws-v1."
_FIXED = {
    "Action": "GetCallerIdentity",
    "Version": "2011-06-15",
    "X-Amz-Algorithm": "AWS4-HMAC-SHA256",
    "X-Amz-SignedHeaders": "host;x-k8s-aws-id",
}
_VARYING = {"X-Amz-Credential", "X-Amz-Date", "X-Amz-Expires"}


class Refused(Exception):
    pass


def signature(sts_host: str, query: Mapping[str, str], cluster: str, secret: str) -> str:
    def digest(text: str) -> str:
        return hashlib.sha256(text.encode()).hexdigest()

    pairs = "&".join(f"{key}={quote(value, safe='')}" for key, value in sorted(query.items()))
    headers = f"host:{sts_host}\nx-k8s-aws-id:{cluster}\n"
    request = "\n".join(("GET", "/", pairs, headers, query["X-Amz-SignedHeaders"], digest("")))
    scope = query["X-Amz-Credential"].split("/")[1:]
    text = "\n".join((query["X-Amz-Algorithm"], query["X-Amz-Date"], "/".join(scope), digest(request)))
    key = f"AWS4{secret}".encode()
    for part in (*scope, text):
        key = hmac.digest(key, part.encode(), "sha256")
    return key.hex()


@dataclass
class Authenticator:
    cluster: EksCluster
    max_age: float = 900
    client_id: str = ""  # of the cluster's OIDC provider, if it has one
    accepted: dict[str, str] = field(default_factory=dict)  # token -> whose it is
    refused: dict[str, str] = field(default_factory=dict)  # token -> why

    def identify(self, token: str) -> str:
        """Whose token it is. Raises `Refused`."""
        check: Callable[[str], str] = self._iam if token.startswith(PREFIX) else self._oidc
        try:
            self.accepted[token] = check(token)
        except (Refused, JoseError, ValueError, KeyError) as error:
            self.refused[token] = str(error)
            raise Refused(str(error)) from None
        return self.accepted[token]

    def _iam(self, token: str) -> str:
        if len(token) > 4096 or "=" in token:
            raise Refused("too long, or padded")
        url = urlsplit(base64.urlsafe_b64decode(token.removeprefix(PREFIX) + "==").decode())
        query = dict(parse_qsl(url.query))
        given = query.pop("X-Amz-Signature")
        if f"{url.scheme}://{url.netloc}{url.path}" != f"{self.cluster.aws.url}/":
            raise Refused("not a request to STS")
        extra = query.keys() - _FIXED.keys() - _VARYING - {"X-Amz-Security-Token"}
        if extra or not _FIXED.items() <= query.items() or not 0 <= int(query["X-Amz-Expires"]) <= 900:
            raise Refused("wrong parameters")
        owner = self.cluster.aws.identity(query["X-Amz-Credential"].split("/")[0])
        if not owner or given != signature(url.netloc, query, self.cluster.name, owner[1]):
            raise Refused("wrong signature, or another cluster's")
        if time.time() - datetime.fromisoformat(query["X-Amz-Date"]).timestamp() > self.max_age:
            raise Refused("expired")
        return owner[0]

    def _oidc(self, token: str) -> str:
        keys = files("moto.cognitoidp").joinpath("resources/jwks-public.json.gz").read_bytes()
        claims = jwt.decode(token, KeySet.import_key_set(json.loads(gzip.decompress(keys)))).claims
        if (claims["token_use"], claims.get("aud")) != ("id", self.client_id):
            raise Refused("not an ID token for this cluster")
        if claims["exp"] < time.time():
            raise Refused("expired")
        return str(claims["cognito:username"])

    @contextmanager
    def serving(self, user: Mapping[str, Any]) -> Iterator["Authenticator"]:
        """Kubernetes sees every valid token as `user`, like an EKS access entry does."""

        @Request.application
        def review(request: Request) -> Response:
            asked = json.loads(request.get_data())
            try:
                self.identify(asked["spec"]["token"])
                status = {"authenticated": True, "user": user}
            except Refused:
                status = {"authenticated": False}
            return Response(json.dumps(asked | {"status": status}), content_type="application/json")

        with host.lock("webhook"):
            server = make_server("127.0.0.1", node.TOKEN_WEBHOOK_PORT, review, threaded=True)
            thread = threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True)
            thread.start()
            try:
                yield self
            finally:
                server.shutdown()
                thread.join()
