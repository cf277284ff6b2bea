"""How processes that torchrun started find each other: one invites, and the others join it and are supervised."""

import errno
import functools
import hmac
import ipaddress
import os
import secrets
import socket
from collections.abc import Collection
from contextlib import suppress
from datetime import timedelta
from typing import NamedTuple, NoReturn

import torch.distributed as dist

from runtime.errors import EngineError
from runtime.executor.processes.channel import Channel
from runtime.executor.processes.main import serve
from runtime.executor.processes.records import Decoder, encode, message

JOIN_SECONDS = 600
_SECRET_BYTES = 32
_RANK_BYTES = 4
_TCP_USER_TIMEOUT = 18  # This is Linux's number for the option, which a Python built on old headers does not name.


class World(NamedTuple):
    """This process's place among those that torchrun started."""

    rank: int
    size: int
    local_rank: int  # its rank among the processes on its machine
    local_size: int


@message
class Invitation(NamedTuple):
    address: str | None  # None if there is nothing to join
    port: int = 0
    secret: bytes = b""


def world() -> World | None:
    if "TORCHELASTIC_RUN_ID" not in os.environ or int(os.environ["WORLD_SIZE"]) == 1:
        return None
    return World(*(int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")))


def _master() -> tuple[socket.AddressFamily, str, int]:
    """The family, address and port of torchrun's store, in IPv4 if it has both."""
    port = int(os.environ["MASTER_PORT"])
    routes = socket.getaddrinfo(os.environ["MASTER_ADDR"], port, type=socket.SOCK_STREAM)
    family, _, _, _, (address, *_) = min(routes, key=lambda route: route[0] != socket.AF_INET)
    return family, str(address), port


@functools.cache  # The cache keeps the server alive for as long as this process runs.
def _host_store() -> dist.Store | None:
    """Serves torchrun's store. Given no socket, torch would listen on every interface even for a loopback master."""
    family, address, port = _master()
    interface = address if ipaddress.ip_address(address).is_loopback else ""
    try:
        listener = socket.create_server((interface, port), family=family)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:  # Our parent serves it already, or the program's own process group does.
            return None
        raise
    return dist.TCPStore(address, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach())


def open_store(name: str) -> dist.Store:
    """The keys under `name` in the job's store. As in `torch.distributed`, rank 0 serves it unless torchrun does."""
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True" and os.environ["RANK"] == "0":
        _host_store()
    _, address, port = _master()
    store = dist.TCPStore(address, port, timeout=timedelta(seconds=JOIN_SECONDS))
    return dist.PrefixStore(f"outrider {os.environ.get('TORCHELASTIC_RESTART_COUNT')} {name}", store)


def own_address() -> str:
    """The address of this machine on its route to the master. Connecting a datagram socket sends nothing."""
    family, address, port = _master()
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((address, port))
        return probe.getsockname()[0]


def _with_keepalive(connection: socket.socket, peer_always_reads: bool) -> Channel:
    """A channel on which a machine that vanishes without closing its connections is noticed within 20 seconds.

    Unacknowledged data has a time limit only if `peer_always_reads`, since that would also cut off a peer that pauses.
    """
    connection.settimeout(None)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    tcp_options = {
        socket.TCP_NODELAY: 1,
        socket.TCP_KEEPIDLE: 5,
        socket.TCP_KEEPINTVL: 3,
        socket.TCP_KEEPCNT: 4,
        _TCP_USER_TIMEOUT: 15000 if peer_always_reads else 0,
    }
    for option, value in tcp_options.items():
        connection.setsockopt(socket.IPPROTO_TCP, option, value)
    return Channel(connection)


def _send_invitations(ranks: Collection[int], invitation: Invitation) -> None:
    store = open_store("invitations")
    for rank in ranks:
        store.set(str(rank), encode(invitation))  # type: ignore[arg-type]


def invite(ranks: Collection[int]) -> dict[int, Channel]:
    """Opens a channel to each process of `ranks`. They call in with a secret that they find in torchrun's store."""
    address = own_address()
    secret = secrets.token_bytes(_SECRET_BYTES)
    joined: dict[int, Channel] = {}
    with socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET) as server:
        _send_invitations(ranks, Invitation(address, server.getsockname()[1], secret))
        server.settimeout(JOIN_SECONDS)
        while len(joined) < len(ranks):
            try:
                connection, _ = server.accept()
            except TimeoutError:
                missing = ", ".join(str(rank) for rank in ranks if rank not in joined)
                raise EngineError(f"torchrun's rank {missing} did not join within {JOIN_SECONDS} s") from None
            connection.settimeout(5)
            greeting = b""
            with suppress(OSError):
                greeting = connection.recv(_SECRET_BYTES + _RANK_BYTES, socket.MSG_WAITALL)
            if hmac.compare_digest(greeting[:_SECRET_BYTES], secret):
                caller = int.from_bytes(greeting[_SECRET_BYTES:])
                joined[caller] = _with_keepalive(connection, peer_always_reads=True)
            else:
                connection.close()
    return joined


def dismiss_the_uninvited() -> None:
    """Lets the other processes exit, when rank 0 turns out to need none of them."""
    if here := world():
        _send_invitations(range(1, here.size), Invitation(None))


def join(rank: int) -> NoReturn:
    """Serves whoever invites this process until they end, and then exits."""
    decoder = Decoder()
    decoder.feed(open_store("invitations").get(str(rank)))
    invitation: Invitation = next(decoder)
    if invitation.address is None:
        os._exit(0)
    channel = _with_keepalive(socket.create_connection((invitation.address, invitation.port)), peer_always_reads=False)
    channel.socket.sendall(invitation.secret + rank.to_bytes(_RANK_BYTES))
    serve(channel)
