"""How the driver and the ranks find each other: on one machine by themselves, on several under torchrun."""

import hmac
import os
import secrets
import select
import socket
import tempfile
import threading
import time
from contextlib import ExitStack, suppress
from datetime import timedelta
from typing import Any

import msgpack
import torch.distributed as dist

from runtime.errors import EngineError
from runtime.kernels.cores import thread_limit
from runtime.workers.channel import Channel, PeerGone, readable, worker_timeout
from runtime.workers.launcher import START_SECONDS, Worker, raise_reported, share_of_cores

_ENTRY = "runtime.pipeline.rank:serve"
_JOIN_SECONDS = 600
_SECRET_BYTES = 32


def torchrun_rank() -> int | None:
    return (
        int(os.environ["RANK"]) if "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ["WORLD_SIZE"]) > 1 else None
    )


def open_store(where: str) -> dist.Store:
    """A file on one machine, which needs no port; else a part of torchrun's own store."""
    if not where.startswith("torchrun:"):
        store: dist.Store = dist.FileStore(where, -1)
    else:
        server = dist.TCPStore(
            os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=timedelta(seconds=_JOIN_SECONDS)
        )
        store = dist.PrefixStore(f"outrider {os.environ.get('TORCHELASTIC_RESTART_COUNT')} {where}", server)
    store.set_timeout(timedelta(seconds=_JOIN_SECONDS))
    return store


def _own_address() -> str:
    """The address of this machine on its route to the master. Connecting a datagram socket sends nothing."""
    routes = socket.getaddrinfo(os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"], type=socket.SOCK_DGRAM)
    family, _, _, _, master = min(routes, key=lambda route: route[0] != socket.AF_INET)
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(master)
        return probe.getsockname()[0]


def _watched(connection: socket.socket) -> Channel:
    """A machine that vanishes without closing its connections is noticed within 20 seconds."""
    connection.settimeout(None)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in {
        socket.TCP_NODELAY: 1,
        socket.TCP_KEEPIDLE: 5,
        socket.TCP_KEEPINTVL: 3,
        socket.TCP_USER_TIMEOUT: 15000,
    }.items():
        connection.setsockopt(socket.IPPROTO_TCP, option, value)
    return Channel(connection)


class Ranks:
    """The driver's connections to every rank. Any death ends them all, with an error that names it."""

    def __init__(self, count: int, settings: dict[str, Any]) -> None:
        self._cleanup, self._timeout = ExitStack(), worker_timeout()
        self._workers: list[Worker] = []
        self._channels: list[Channel] = []
        try:
            if torchrun_rank() == 0:
                self._start_under_torchrun(count, settings)
            else:
                self._start_locally(count, settings)
        except BaseException:
            self.close()
            raise

    def _spawn(self, rank: int, settings: dict[str, Any], sharing_cores: int, fds: tuple[int, ...] = ()) -> None:
        worker = Worker(
            f"rank {rank}",
            _ENTRY,
            {**settings, "rank": rank},
            fds,
            share_of_cores(thread_limit(), sharing_cores),
        )
        self._cleanup.callback(worker.close)
        self._workers.append(worker)
        self._channels.append(worker.channel)

    def _start_locally(self, count: int, settings: dict[str, Any]) -> None:
        file = self._cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115 (nameless, so a kill leaves nothing)
        settings = {**settings, "store": f"/proc/self/fd/{file.fileno()}", "address": "127.0.0.1", "torchrun": False}
        for rank in range(count):
            self._spawn(rank, settings, count, (file.fileno(),))

    def _start_under_torchrun(self, count: int, settings: dict[str, Any]) -> None:
        """Rank 0 drives, and runs its own stage in a child. The others call in, with a secret from torchrun's store."""
        if count != int(os.environ["WORLD_SIZE"]):
            raise ValueError(
                f"torchrun started {os.environ['WORLD_SIZE']} processes, and this layout has {count} ranks"
            )
        address, secret = _own_address(), secrets.token_bytes(_SECRET_BYTES)
        settings = {**settings, "store": "torchrun:ranks", "torchrun": True}
        self._spawn(0, {**settings, "address": address}, 1)
        joined: dict[int, Channel] = {}
        with socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET) as server:
            open_store("torchrun:driver").set("invitation", msgpack.packb([address, server.getsockname()[1], secret]))
            server.settimeout(_JOIN_SECONDS)
            while len(joined) < count - 1:
                try:
                    connection = self._cleanup.enter_context(server.accept()[0])
                except TimeoutError:
                    raise EngineError(
                        f"only {len(joined) + 1} of {count} ranks joined within {_JOIN_SECONDS} s"
                    ) from None
                connection.settimeout(5)
                with suppress(OSError):
                    greeting = connection.recv(_SECRET_BYTES + 4, socket.MSG_WAITALL)
                    if hmac.compare_digest(greeting[:_SECRET_BYTES], secret):
                        joined[int.from_bytes(greeting[_SECRET_BYTES:])] = _watched(connection)
        self._channels += [joined[rank] for rank in range(1, count)]
        for rank in range(1, count):
            joined[rank].limit_sends()
            self.send(rank, settings)

    def send(self, rank: int, *message: Any) -> None:
        with suppress(PeerGone):  # `collect` reports it, after any last words
            self._channels[rank].send(*message)

    def collect(self, ranks: set[int], starting: bool = False) -> dict[int, list[Any]]:
        """One message from each of `ranks`, watching all the others meanwhile.

        A tick may take any time, so each rank also says now and then that it is alive.
        """
        patience, heard = START_SECONDS if starting else self._timeout, [time.monotonic()] * len(self._channels)
        messages: dict[int, list[Any]] = {}
        by_fd = {channel.fileno(): rank for rank, channel in enumerate(self._channels)}
        while messages.keys() != ranks:
            ready = readable(by_fd, max(0, min(heard) + patience - time.monotonic()))
            for fd, rank in by_fd.items():
                if fd not in ready:
                    if time.monotonic() - heard[rank] >= patience:
                        raise EngineError(f"rank {rank} has not answered for {patience:g} s")
                    continue
                heard[rank] = time.monotonic()
                try:
                    for message in self._channels[rank].available():
                        if message[0] == "failed":
                            self._blame_the_killed()
                            raise_reported(f"rank {rank}", message)
                        if message[0] != "alive":
                            messages[rank] = message
                except PeerGone as error:
                    cause = self._workers[rank].cause_of_death() if rank < len(self._workers) else f"was lost ({error})"
                    raise EngineError(f"rank {rank} {cause}") from None
        return messages

    def _blame_the_killed(self) -> None:
        """A rank's death makes its neighbours fail too, and they may be heard first."""
        time.sleep(0.1)
        for worker in self._workers:
            if (worker.process.poll() or 0) < 0:
                raise EngineError(f"{worker.name} {worker.cause_of_death()}")

    def close(self, orderly: bool = False) -> None:
        if orderly:
            for rank in range(len(self._workers), len(self._channels)):
                self.send(rank, "stop")
        self._cleanup.close()


def join_driver() -> None:
    """What every torchrun process but the first does: serve as a rank until the driver ends, then exit."""
    from runtime.pipeline.rank import serve
    from runtime.workers.main import reporting_failure

    rank = int(os.environ["RANK"])
    host, port, secret = msgpack.unpackb(open_store("torchrun:driver").get("invitation"))
    channel = _watched(socket.create_connection((host, port)))
    channel.socket.sendall(secret + rank.to_bytes(4))

    def exit_with_driver() -> None:  # this rank may be blocked on a peer, and not reading
        poll = select.poll()
        poll.register(channel, select.POLLRDHUP)
        poll.poll()
        time.sleep(3)  # an orderly stop is read in this time
        os._exit(1)

    threading.Thread(target=exit_with_driver, daemon=True).start()
    reporting_failure(
        channel, lambda: serve(channel, {**channel.receive()[0], "rank": rank, "address": _own_address()})
    )
