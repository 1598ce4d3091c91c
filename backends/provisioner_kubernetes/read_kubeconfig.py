"""A script: `read_kubeconfig.py PATHS CONTEXT TEMPORARY_DIRECTORY` prints what a kubeconfig comes to.

It is a process of its own so that the service need not hold the `kubernetes` library in memory, and can
end a credential plug-in that hangs.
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


class _Fail(logging.Handler):
    """The library only logs a plug-in's failure, and would go on anonymously."""

    def emit(self, record: logging.LogRecord) -> None:
        sys.exit(record.getMessage())


def read(paths: str, context: str, directory: str) -> dict[str, Any]:
    merged = KubeConfigMerger(paths)
    names = [item["name"] for item in merged.config["contexts"].value]
    if (context := context or merged.config.safe_get("current-context")) not in names:
        sys.exit(f"it has no context {context!r}; set `context` to one of: {', '.join(names)}")
    # Saving matters for OIDC, where a refresh token works only once.
    loader = KubeConfigLoader(
        merged.config, context, None, None, config_persister=merged.save_changes, temp_file_path=directory
    )
    loader.load_and_set(SimpleNamespace(api_key={}))
    found = vars(loader)
    files = [*merged.paths, *(found.get(key) for key in ("ssl_ca_cert", "cert_file", "key_file"))]
    if token_file := loader._user and loader._user.safe_get("tokenFile"):
        files.append(str(Path(loader._user.path).parent / token_file))
    keys = ("host", "token", "ssl_ca_cert", "cert_file", "key_file", "verify_ssl", "tls_server_name", "proxy")
    return {key: found.get(key) for key in keys} | {
        "namespace": loader.current_context["context"].get("namespace"),
        "expires": found["expiry"].timestamp() if found.get("expiry") else None,
        "files": [file for file in files if file and not file.startswith(directory)],
    }


if __name__ == "__main__":
    logging.getLogger().addHandler(_Fail(logging.ERROR))
    try:
        print(json.dumps(read(*sys.argv[1:])), flush=True)
        os._exit(0)  # an orderly exit would delete the key files before the caller has read them
    except yaml.YAMLError as error:
        # Its own message quotes the line, which may hold a token.
        mark = getattr(error, "problem_mark", None)
        sys.exit("it is not valid YAML" + (f", at line {mark.line + 1}" if mark else ""))
    except OSError as error:
        sys.exit(f"{error.filename}: {error.strerror}")
    except Exception as error:
        # The library names a missing key by quoting the whole entry, credentials and all.
        text = str(error).partition("{")[0] if type(error).__name__ == "ConfigException" else ""
        sys.exit(text or "it does not have the form of a kubeconfig")
