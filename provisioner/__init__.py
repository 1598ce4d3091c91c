"""Starts HTCondor pilots for waiting jobs.

Backend authors use `provisioner.backend` and `provisioner.testing`. Every other module is internal.
"""
