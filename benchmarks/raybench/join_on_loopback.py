"""Ray's command line, for a node that joins a head on loopback.

With RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 Ray refuses to join a cluster, and without it Ray swaps 127.0.0.1 for the
machine's outer address and listens there. So the variable stays 0, and only this process is told otherwise.
"""

from unittest import mock

from ray._private import ray_constants, services
from ray.scripts import scripts

if __name__ == "__main__":
    with (
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", True),
        mock.patch.object(services, "get_node_ip_address", return_value="127.0.0.1"),
    ):
        scripts.main()  # type: ignore[no-untyped-call]
