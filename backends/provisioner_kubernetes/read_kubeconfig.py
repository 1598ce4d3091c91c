"""A script: `read_kubeconfig.py PATHS CONTEXT TEMPORARY_DIRECTORY` prints a kubeconfig's settings as JSON.

It is a separate process, so the service does not load the large `kubernetes` library, and can kill a
credential plug-in that hangs.
"""

import json
import logging
import os
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import yaml
from kubernetes.config.kube_config import KubeConfigLoader, KubeConfigMerger

from provisioner.files import Unreadable, decode, read_text

_SETTINGS = ("host", "ssl_ca_cert", "cert_file", "key_file", "verify_ssl", "tls_server_name", "proxy")


class _Fail(logging.Handler):
    """The library only logs a plug-in's failure, and would continue without credentials."""

    def emit(self, record: logging.LogRecord) -> None:
        sys.exit(record.getMessage())


def read(paths: str, context: str, directory: str) -> dict[str, Any]:
    merged = KubeConfigMerger(paths)
    names = [item["name"] for item in merged.config["contexts"].value]
    if (context := context or merged.config.safe_get("current-context")) not in names:
        sys.exit(f"it has no context {context!r}; set `context` to one of: {', '.join(names)}")
    entry = merged.config["contexts"].get_with_name(context)["context"]
    user = merged.config["users"].get_with_name(entry.safe_get("user"), safe=True)
    token_file = _decode_token(user["user"]) if user else None
    # With OIDC a refresh token works only once, so the new one must be saved.
    loader = KubeConfigLoader(
        merged.config, context, None, None, config_persister=merged.save_changes, temp_file_path=directory
    )
    found = SimpleNamespace(api_key={}, **dict.fromkeys(_SETTINGS))
    loader.load_and_set(found)
    expiry = getattr(loader, "expiry", None)  # set only for credentials that expire
    files = [*merged.paths, found.ssl_ca_cert, found.cert_file, found.key_file, token_file]
    return {key: getattr(found, key) for key in _SETTINGS} | {
        "token": next(iter(found.api_key.values()), None),
        "namespace": entry.safe_get("namespace"),
        "expires": expiry.timestamp() if expiry else None,
        "files": [file for file in files if file and not file.startswith(directory)],
    }


def _decode_token(user: Any) -> str | None:
    """Decodes the token as we do all text, which the library does not. Returns the path of its file."""
    path = Path(user.path).parent / user["tokenFile"] if user.safe_get("tokenFile") else None
    if "auth-provider" not in user:  # a provider has its own token, and may save the kubeconfig
        try:
            if token := user.safe_get("token"):
                user.value["token"] = decode(str(token).encode())
            elif path and "token" not in user:
                user.value["token"] = read_text(path)
        except Unreadable as error:
            sys.exit(f"{path} {error}")
    return str(path) if path else None


if __name__ == "__main__":
    logging.getLogger().addHandler(_Fail(logging.ERROR))
    try:
        print(json.dumps(read(*sys.argv[1:])), flush=True)
        os._exit(0)  # a normal exit would delete the key files before the caller has read them
    except yaml.YAMLError as error:
        # Its own message quotes the line, which may hold a token.
        mark = getattr(error, "problem_mark", None)
        sys.exit("it is not valid YAML" + (f", at line {mark.line + 1}" if mark else ""))
    except OSError as error:
        sys.exit(f"{error.filename}: {error.strerror}")
    except Exception as error:
        # For a missing key, the library quotes the whole entry, including credentials.
        text = str(error).partition("{")[0] if type(error).__name__ == "ConfigException" else ""
        sys.exit(text or "it does not have the form of a kubeconfig")
