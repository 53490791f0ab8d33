"""The variables that keep every cloud client on loopback, with credentials that are good for nothing."""

import os
import socket
from contextlib import ExitStack

HOST = "127.0.0.1"
# Nothing listens here, so a client that was given no server is refused at once.
NOWHERE = f"http://{HOST}:1"
ACCESS_KEY = "testing"
SECRET_KEY = "testing"

_FOREIGN = ("AWS_", "GOOGLE_", "GCE_", "GCLOUD_", "CLOUDSDK_", "TENSORSTORE_S3_", "TENSORSTORE_GCS_", "BOTO_")
_PROXIES = ("http_proxy", "https_proxy", "all_proxy")


def isolate():
    """Drop the user's cloud settings from this process and its children. Call it before any client is made."""
    for name in list(os.environ):
        if name.startswith(_FOREIGN) or name.lower() in _PROXIES:
            del os.environ[name]
    nowhere = NOWHERE.removeprefix("http://")
    os.environ.update(
        AWS_ACCESS_KEY_ID=ACCESS_KEY,
        AWS_SECRET_ACCESS_KEY=SECRET_KEY,
        AWS_REGION="us-east-1",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
        AWS_EC2_METADATA_SERVICE_ENDPOINT=NOWHERE,
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        BOTO_CONFIG=os.devnull,
        GOOGLE_AUTH_TOKEN_FOR_TESTING="testing",
        GOOGLE_CLOUD_PROJECT="testing",
        CLOUDSDK_CONFIG=os.devnull,
        NO_GCE_CHECK="true",
        GCE_METADATA_HOST=nowhere,
        GCE_METADATA_ROOT=nowhere,
        GCE_METADATA_IP=nowhere,
        NO_PROXY="*",
        no_proxy="*",
        **endpoint_variables("s3", NOWHERE),
        **endpoint_variables("gs", NOWHERE),
    )


def endpoint_variables(scheme, endpoint):
    """Return the variables that send the clients of `scheme` ("s3" or "gs") to `endpoint`."""
    names = ["AWS_ENDPOINT_URL"] if scheme == "s3" else ["STORAGE_EMULATOR_HOST", "TENSORSTORE_GCS_HTTP_URL"]
    return dict.fromkeys(names, endpoint)


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for _ in range(count)]
