"""Sets up the virtual network. It runs as a program, because it must be inside the switch's network namespace."""

import sys
from pathlib import Path

from pyroute2 import IPRoute, netns  # type: ignore[import-untyped]

SUBNET = "10.77.0"


def make_switch() -> None:
    with IPRoute() as switch:
        switch.link("add", ifname="switch", kind="bridge", state="up")


def probe() -> None:
    """Fails unless the kernel has both kinds of link."""
    make_switch()
    with IPRoute() as switch:
        switch.link("add", ifname="one", kind="veth", peer="two")


def plug(number: str, pid: str) -> None:
    """Connects the network namespace of process `pid` to the switch. No machine has its gateway's address."""
    with IPRoute() as switch:
        switch.link("add", ifname=f"port{number}", kind="veth", peer={"ifname": "eth0", "net_ns_pid": int(pid)})
        switch.link("set", ifname=f"port{number}", master=switch.link_lookup(ifname="switch")[0], state="up")
    with Path(f"/proc/{pid}/ns/net").open() as namespace:
        netns.setns(namespace, flags=0)
    with IPRoute() as machine:
        machine.addr("add", index=machine.link_lookup(ifname="eth0")[0], address=f"{SUBNET}.{number}", prefixlen=24)
        for name in "eth0", "lo":
            machine.link("set", ifname=name, state="up")
        machine.route("add", dst="default", gateway=f"{SUBNET}.254")


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
