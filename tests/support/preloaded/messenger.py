"""Is started in a program's place, sends the server all that the program would have started with, and exits."""

import json
import os
import resource
import socket
import sys

server, passed, may_start_helpers = json.loads(sys.argv[1])
at = len(sys.orig_argv) - len(sys.argv)
namespaces = [name for name in ("user", "net", "pid", "mnt") if os.path.exists(f"/proc/self/ns/{name}")]
request = {
    "python": sys.orig_argv[:at],
    "arguments": sys.argv[2:],
    "path": sys.path if sys.flags.safe_path else sys.path[1:],
    "is_path_safe": sys.flags.safe_path,
    "xoptions": sys._xoptions,
    "hidden": [name for name, module in sys.modules.items() if module is None],
    "environment": dict(os.environ),
    "limits": [(kind, resource.getrlimit(kind)) for kind in (resource.RLIMIT_NOFILE, resource.RLIMIT_FSIZE)],
    "streams": [
        (stream.encoding, stream.errors, stream.line_buffering, stream.write_through)
        for stream in (sys.stdin, sys.stdout, sys.stderr)
    ],
    "descriptors": [0, 1, 2, *passed],
    "namespaces": namespaces,
    "may_start_helpers": may_start_helpers,
}
opened = [os.open(path, os.O_RDONLY) for path in (".", *(f"/proc/self/ns/{name}" for name in namespaces))]
socket.send_fds(socket.socket(fileno=server), [json.dumps(request).encode()], request["descriptors"] + opened)
os._exit(0)
