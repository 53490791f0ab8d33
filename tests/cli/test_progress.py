import os
import pty
import subprocess
from contextlib import suppress

from tests.checkpoints import COMMAND, FOUR

SHOW_CURSOR = b"\x1b[?25h"


def test_the_bar_is_gone_before_the_result_is_printed():
    terminal, device = pty.openpty()
    shown, environment = b"", {**os.environ, "TERM": "xterm"}
    with subprocess.Popen([*COMMAND, "verify", FOUR.path], stdout=device, stderr=device, env=environment):
        os.close(device)
        with suppress(OSError):  # the end of a terminal's output is an error
            while data := os.read(terminal, 4096):
                shown += data
    os.close(terminal)
    assert shown.rindex(SHOW_CURSOR) < shown.index(b"Sound")
