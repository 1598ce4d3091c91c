"""Measures each job's memory and disk, and stops a job before the whole pilot is killed for its usage.

An unprivileged pilot cannot give each job a cgroup or its own /tmp, so the kernel does not do this.
The guard tells the startd what it finds, and the policy in condor_config puts the job on hold.

It runs on the image's own Python, 3.9 or later, and uses only the standard library.
"""
