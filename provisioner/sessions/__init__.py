"""Interactive jobs, for `provisioner session` and for JupyterHub. See docs/interactive.md.

This package runs on an access point. It talks to the schedd with HTCondor's commands, since those can run
under another account, and never to the engine.
"""
