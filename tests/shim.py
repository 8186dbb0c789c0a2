"""Stands on a script's PATH as `broker`, and has the command forked: `python shim.py SOCKET ARGUMENTS`."""

import json
import os
import signal
import socket
import sys

with socket.socket(socket.AF_UNIX) as parent, parent.makefile() as replies:
    parent.connect(sys.argv[1])
    socket.send_fds(parent, [b" "], [0, 1, 2])
    parent.sendall(json.dumps([sys.argv[2:], dict(os.environ), os.getcwd()]).encode() + b"\n")  # noqa: PTH109
    pid = int(replies.readline())
    signal.signal(signal.SIGTERM, lambda number, _: os.kill(pid, number))
    sys.exit(int(replies.readline()))
