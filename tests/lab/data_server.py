"""An HTTP server on the lab's own address, which jobs download from and upload to."""

import threading
from contextlib import contextmanager
from functools import partial
from http import HTTPStatus
from http.server import SimpleHTTPRequestHandler
from pathlib import Path
from socketserver import ThreadingTCPServer

from lab import node


class Handler(SimpleHTTPRequestHandler):
    def do_PUT(self):
        file = Path(self.translate_path(self.path))
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response(HTTPStatus.CREATED)
        self.end_headers()


@contextmanager
def serving(folder):
    """Gives the URL of the folder."""
    # Not HTTPServer, which looks up its own name. The lab has no DNS.
    with ThreadingTCPServer((node.ADDRESS, 0), partial(Handler, directory=folder)) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://{node.ADDRESS}:{server.server_address[1]}"
        finally:
            server.shutdown()
