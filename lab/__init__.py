"""A real HTCondor pool and a real Kubernetes cluster on one Linux machine. See docs/lab.md."""
