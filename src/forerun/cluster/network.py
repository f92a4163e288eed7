"""This machine's addresses and routes. Apart from looking up names, nothing here sends a packet."""

import ipaddress
import os
import socket

import psutil

from forerun.files.errors import UserError

_ANY_PORT = 9  # A route does not depend on the port.


def is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def is_loopback(host: str) -> bool:
    """Judge by spelling, since a node's name may resolve to 127.0.1.1 here and not elsewhere."""
    return host == "localhost" or (is_address(host) and ipaddress.ip_address(host).is_loopback)


def is_this_machine(host: str) -> bool:
    if host == socket.gethostname():
        return True
    local_addresses = _interfaces_by_address()
    return any(address in local_addresses for _, address in _resolve(host))


def address_towards(host: str) -> str | None:
    """Return the local address that packets to `host` would come from."""
    for family, address in _resolve(host):
        try:
            with socket.socket(family, socket.SOCK_DGRAM) as probe:
                probe.connect((address, _ANY_PORT))  # For UDP, this only chooses a route.
                return str(probe.getsockname()[0])
        except OSError:
            continue
    return None


def interface_towards(master_host: str) -> str | None:
    """Return the local interface that routes to the master, if that can be told."""
    address = address_towards(master_host)
    if address is None or (is_loopback(address) and not is_loopback(master_host)):
        return None  # The master's own name, as its /etc/hosts has it, says nothing of the route.
    return interface_of(address)


def interface_of(address: str) -> str | None:
    return _interfaces_by_address().get(address)


def listen(host: str, port: int) -> socket.socket:
    """Listen on loopback if `host` is loopback, and otherwise everywhere. Port 0 picks a port."""
    try:
        if is_loopback(host):
            family, address = _resolve(host)[0]
            return socket.create_server((address, port), family=family)
        if socket.has_dualstack_ipv6():
            return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
        return socket.create_server(("", port))
    except OSError as error:
        cause = os.strerror(error.errno).lower() if error.errno else error
        advice = "set another with --started_port, or in the variable that gives it"
        raise UserError(f"cannot listen on port {port} ({cause}); {advice}") from None


def _resolve(host: str) -> list[tuple[socket.AddressFamily, str]]:
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_DGRAM)
    except (OSError, UnicodeError):
        return []
    return [(family, str(address[0])) for family, _, _, _, address in found]


def _interfaces_by_address() -> dict[str, str]:
    return {
        entry.address.partition("%")[0]: interface
        for interface, addresses in psutil.net_if_addrs().items()
        for entry in addresses
        if entry.family in (socket.AF_INET, socket.AF_INET6)
    }
