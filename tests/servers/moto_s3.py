"""Serve moto's S3 on a loopback port: `python moto_s3.py PORT`."""

import io
import logging
import sys
import threading

from moto.moto_server.werkzeug_app import create_backend_app
from werkzeug.serving import make_server
from werkzeug.wsgi import get_input_stream


def in_turn(application):
    """Let moto handle one request at a time, once its body has arrived whole.

    moto checks a condition and writes in two steps, and closes an object that another thread is reading.
    """
    turn = threading.Lock()

    def handle(environment, start_response):
        environment["wsgi.input"] = io.BytesIO(get_input_stream(environment).read())
        with turn:
            return list(application(environment, start_response))

    return handle


if __name__ == "__main__":
    logging.getLogger("werkzeug").setLevel(logging.CRITICAL)
    make_server("127.0.0.1", int(sys.argv[1]), in_turn(create_backend_app("s3")), threaded=True).serve_forever()
