"""The Kubernetes backend."""

from provisioner_kubernetes.backend import KubernetesBackend

__all__ = ["KubernetesBackend"]
