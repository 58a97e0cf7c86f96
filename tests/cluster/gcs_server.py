"""A read-only stand-in for Google Cloud Storage, of the current folder. It prints its port."""

import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        name = Path(unquote(urlsplit(self.path).path)).name
        body, status = Path(name).read_bytes(), 200
        size, headers = len(body), {"x-goog-generation": "1"}
        if "alt=media" not in self.path:
            about = {"name": name, "bucket": "bucket", "size": str(size), "generation": "1"}
            body = json.dumps(about).encode()
        elif wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            first, last = int(wanted[1]), min(int(wanted[2] or size), size - 1)
            # As on the real service, no range may start at the end.
            body, status = body[first : last + 1], 206 if first < size else 416
            headers["Content-Range"] = f"bytes {first}-{last}/{size}"
        self.send_response(status)
        for header in (headers | {"Content-Length": len(body)}).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body)


if __name__ == "__main__":
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    print(server.server_port, flush=True)
    server.serve_forever()
