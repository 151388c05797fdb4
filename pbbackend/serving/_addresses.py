"""Where a model server listens."""

import socket

from pbbackend.errors import BadValue, ConfigError

Address = tuple[str, int]  # A host and a port. Port 0 takes any free one.


def check_address(name: str, address: object) -> None:
    match address:
        case ("", int()):  # A socket would take that for every address.
            raise BadValue(f"the {name} address is empty: use 127.0.0.1 for this machine alone, or 0.0.0.0 for any")
        case (str(), int(port)) if 0 <= port < 1 << 16:
            return
    raise BadValue(f'{name} is {address!r}, but must be a host and a port, such as ("127.0.0.1", 8000)')


def bind(name: str, address: Address) -> socket.socket:
    host, port = address[0].strip("[]"), address[1]
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:
        raise ConfigError(f"cannot listen on {host} port {port}: {error}. Choose another {name} port") from None


def written(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
