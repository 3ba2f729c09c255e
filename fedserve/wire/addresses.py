"""HOST:PORT addresses."""

from ipaddress import ip_address

from fedserve.errors import ConfigError


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or int(port) > 65535:
        raise ConfigError(f"{address!r} is not an address of the form HOST:PORT")
    return host, int(port)


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"
