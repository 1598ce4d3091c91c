"""The Amazon EKS backend."""

try:
    import boto3  # noqa: F401
except ImportError:
    raise ImportError(
        "it needs boto3; install the extra with: pip install 'pilot-provisioner[eks]'"
    ) from None

from provisioner_eks.backend import EksBackend

__all__ = ["EksBackend"]
