"""Jupyter behind the portal's /node/HOST/PORT/ proxy."""

import os

from jupyter_server.auth.login import LoginFormHandler


class LoginFromCard(LoginFormHandler):
    def check_xsrf_cookie(self) -> None:
        """The portal's card has the password, but no XSRF cookie. All other pages keep the check."""


c = get_config()  # noqa: F821
c.IdentityProvider.login_handler_class = LoginFromCard
c.ServerApp.ip = os.environ["host"]  # noqa: SIM112
c.ServerApp.port = int(os.environ["port"])  # noqa: SIM112
c.ServerApp.port_retries = 0
c.ServerApp.base_url = f"/node/{c.ServerApp.ip}/{c.ServerApp.port}/"
c.ServerApp.allow_origin = os.environ["PORTAL_ORIGIN"]
