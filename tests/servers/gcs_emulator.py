"""Serve gcp-storage-emulator on a loopback port: `python gcs_emulator.py PORT [--bare]`.

The emulator ignores the conditions on generations, and lacks a few other things that Cloud Storage documents.
Unless it runs bare, the shim here adds them. What a test shows of those, it shows against this file.
"""

import io
import json
import logging
import re
import sys
import threading
from functools import partial
from http.server import ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

from gcp_storage_emulator.exceptions import NotFound
from gcp_storage_emulator.server import RequestHandler
from gcp_storage_emulator.storage import Storage

_OBJECT = re.compile(r"/b/(?P<bucket>[^/]+)/o(/(?P<name>[^/]+))?(/(compose|(copy|rewrite)To/b/[^/]+/o/(?P<to>.+)))?$")
_NAME_IN_BODY = re.compile(rb'"name":\s*("(?:[^"\\]|\\.)*")')
_turn = threading.Lock()


class Bare(RequestHandler):
    """The emulator as it is, one request at a time, but a slow or idle client does not hold up the others."""

    def _serve(self):
        size = int(self.headers.get("Content-Length", 0))
        self.body = self.rfile.read(size)
        if len(self.body) < size:
            return
        if size:
            self.rfile = io.BytesIO(self.body)
        client, self.wfile = self.wfile, io.BytesIO()
        with _turn:
            self.emulate()
        client.write(self.wfile.getvalue())

    do_GET = do_PUT = do_POST = do_DELETE = do_PATCH = _serve

    def emulate(self):
        getattr(RequestHandler, f"do_{self.command}")(self)


class Shimmed(Bare):
    found = None

    def emulate(self):
        query = dict(parse_qsl(urlsplit(self.path).query))
        self.found = self._find(query)
        generation = self.found["generation"] if self.found else "0"
        if self.command == "GET" and not self.found:
            refusal = None
        elif query.get("ifGenerationMatch", generation) != generation:
            refusal = 412
        elif query.get("ifGenerationNotMatch") == generation:
            refusal = 304
        elif query.get("generation", generation) != generation:
            refusal = 404
        else:
            refusal = self._settle_range()
        if refusal:
            self.send_response(refusal)
            self.send_header("Content-Length", "0")
            self.end_headers()
        else:
            super().emulate()

    def end_headers(self):
        if self.command == "GET" and self.found:
            self.send_header("x-goog-generation", self.found["generation"])
            self.send_header("x-goog-metageneration", self.found["metageneration"])
            self.send_header("x-goog-stored-content-length", self.found["size"])
        super().end_headers()

    def _find(self, query):
        """Return the metadata of the object that the request reads or writes, if there is one."""
        path = _OBJECT.search(urlsplit(self.path).path)
        if not path:
            return None
        name = unquote(path["to"] or path["name"] or "") or query.get("name")
        if not name and (in_body := _NAME_IN_BODY.search(self.body[:4096])):
            name = json.loads(in_body[1])
        try:
            return self.storage.get_file_obj(path["bucket"], name)
        except NotFound:
            return None

    def _settle_range(self):
        """Spell out a range that counts from the end, and refuse one that starts past it."""
        if not self.found or not (wanted := re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", ""))):
            return None
        size = int(self.found["size"])
        if wanted[1]:
            return 416 if int(wanted[1]) >= size else None
        self.headers.replace_header("Range", f"bytes={max(0, size - int(wanted[2]))}-")
        return None


class _Memory(Storage):
    def _write_config_to_file(self):
        """The emulator saves the metadata of all objects after each write, for a restart that never comes."""


class _Listener(ThreadingHTTPServer):
    request_queue_size = 1024


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    handler = partial(Bare if "--bare" in sys.argv else Shimmed, _Memory(use_memory_fs=True))
    _Listener(("127.0.0.1", int(sys.argv[1])), handler).serve_forever()
