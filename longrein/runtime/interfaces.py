"""This machine's network interfaces."""

import os

import psutil

_GLOO_INTERFACE = "GLOO_SOCKET_IFNAME"


def gloo_environment(address: str) -> dict[str, str]:
    """Return the variables that make Gloo, which has no keys, listen only on the interface that has this address.

    An interface that this process's own environment names is left as it is.
    """
    if _GLOO_INTERFACE in os.environ:
        return {}
    for interface, addresses in psutil.net_if_addrs().items():
        if any(assigned.address == address for assigned in addresses):
            return {_GLOO_INTERFACE: interface}
    return {}
