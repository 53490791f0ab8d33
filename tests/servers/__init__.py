"""Object stores on loopback, for tests and benchmarks. Importing this package imports no cloud library."""

from tests.servers.environment import endpoint_variables, free_ports, isolate
from tests.servers.objects import download, keys, new_bucket, read, remove, upload, write
from tests.servers.proxy import Fault, Proxy, together
from tests.servers.running import KINDS, Server, serving

__all__ = [
    "KINDS",
    "Fault",
    "Proxy",
    "Server",
    "download",
    "endpoint_variables",
    "free_ports",
    "isolate",
    "keys",
    "new_bucket",
    "read",
    "remove",
    "serving",
    "together",
    "upload",
    "write",
]
