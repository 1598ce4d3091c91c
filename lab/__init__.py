"""A real HTCondor pool and a real Kubernetes cluster on one Linux machine. See docs/lab.md."""

import sys

if sys.platform == "win32":  # the modules that would say so cannot be imported there
    sys.exit("lab: the lab needs Linux with apt, and root. Run it in a Debian or Ubuntu virtual machine.")
