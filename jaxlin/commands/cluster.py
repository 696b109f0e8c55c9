"""Initializes JAX's distributed runtime for a multi-host run."""

import functools
import ipaddress
import re
import socket
from typing import Any

from jaxlin.errors import InputError

ADDRESS_PATTERN = re.compile(r"\[?(?P<host>.+?)\]?:(?P<port>\d{1,5})")
COORDINATOR_ADDRESS_KEY = "jaxlin/coordinator"
KEY_VALUE_TIMEOUT_MS = 60_000


def _resolve_coordinator(coordinator: str) -> tuple[str, str, int]:
    """Returns the host name as given, its IP address, and the port."""
    match = ADDRESS_PATTERN.fullmatch(coordinator)
    if not match or not 0 < int(match["port"]) < 2**16:
        raise InputError(f"--coordinator must be HOST:PORT, with a port from 1 to 65535, not {coordinator!r}")
    try:
        address_infos = socket.getaddrinfo(match["host"], match["port"], type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise InputError(f"--coordinator: cannot find the host {match['host']!r} ({error})") from None
    return match["host"], str(address_infos[0][4][0]), int(match["port"])


def get_bind_address(coordinator: str) -> str:
    """Returns the address that process 0 listens on. It is tested first, because JAX aborts if it cannot bind."""
    host, address, port = _resolve_coordinator(coordinator)
    # Many hosts resolve their own name to a loopback address, which other hosts cannot reach.
    should_bind_all = ipaddress.ip_address(address).is_loopback and host not in (address, "localhost")
    try:
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        socket.create_server(("" if should_bind_all else address, port), family=family).close()
    except OSError as error:
        raise InputError(
            f"--coordinator: process 0 cannot listen on {coordinator} ({error.strerror}). "
            "Name this host, and a port that is free"
        ) from None
    return f"[::]:{port}" if should_bind_all else coordinator


def _is_hostname_loopback() -> bool:
    try:
        return ipaddress.ip_address(socket.gethostbyname(socket.gethostname())).is_loopback
    except OSError:
        return True  # Gloo also falls back to the loopback address.


def _configure_cpu_collectives(address: str, port: int, process_id: int) -> None:
    """Makes Gloo advertise a routable address instead of the host name's. JAX has no public API for this."""
    from jax._src import distributed, xla_bridge
    from jaxlib import _jax

    client: Any = distributed.global_state.client
    if process_id == 1:  # Only another host knows the address at which process 0 is reachable.
        client.key_value_set(COORDINATOR_ADDRESS_KEY, address)
    if not _is_hostname_loopback():
        return
    with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM) as udp_socket:
        udp_socket.connect((address, port))  # Selects the outgoing interface and sends no packet.
        if process_id:
            local_address = udp_socket.getsockname()[0]
        else:
            local_address = client.blocking_key_value_get(COORDINATOR_ADDRESS_KEY, KEY_VALUE_TIMEOUT_MS)
    collectives = _jax.make_gloo_tcp_collectives(distributed_client=client, hostname=local_address)
    xla_bridge.register_backend_factory("cpu", lambda: xla_bridge.make_cpu_client(collectives), fail_quietly=False)


@functools.cache  # A process joins once, even if it executes several runs.
def join_cluster(coordinator: str, process_count: int | None, process_id: int | None) -> None:
    """`coordinator` is process 0's HOST:PORT, or "auto" to detect a TPU pod or Slurm job."""
    import jax

    if coordinator == "auto":
        try:
            jax.distributed.initialize()
        except ValueError as error:
            raise InputError(f"--coordinator=auto found no TPU pod or Slurm job ({error})") from None
        return
    _, address, port = _resolve_coordinator(coordinator)
    jax.distributed.initialize(
        coordinator,
        process_count,
        process_id,
        cluster_detection_method="deactivate",
        coordinator_bind_address=None if process_id else get_bind_address(coordinator),
    )
    if process_count != 1:
        _configure_cpu_collectives(address, port, process_id or 0)
