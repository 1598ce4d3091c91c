"""What the service remembers from cycle to cycle. Each part is a frozen value with its own `update`."""

from provisioner.state.evidence import Evidence, learn

__all__ = ["Evidence", "learn"]
