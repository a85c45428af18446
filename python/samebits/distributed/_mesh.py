"""A TCP connection between each two ranks, for news alone. NCCL and Gloo cannot say which rank is
late or dead, and a connection ends with its process."""

import contextlib
import fcntl
import hmac
import ipaddress
import json
import os
import secrets
import selectors
import socket
import struct
import time
import weakref
from collections.abc import Iterator
from typing import Any

from ._liveness import machine
from ._rendezvous import StoreRendezvous

_SIOCGIFADDR = 0x8915
_GREETING = struct.Struct("!16sI")  # the listener's secret, and the caller's rank
_meshes: weakref.WeakSet["Mesh"] = weakref.WeakSet()


def _addresses() -> Iterator[str]:
    """Those that this machine may be known by, best first."""
    if interface := os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]:
        with contextlib.suppress(OSError), socket.socket() as probe:
            reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", interface.encode()))
            yield socket.inet_ntoa(reply[20:24])
    for host in filter(None, (os.environ.get("MASTER_ADDR"), socket.gethostname())):
        with contextlib.suppress(OSError):
            family, kind, _, _, target = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
            with socket.socket(family, kind) as probe:
                probe.connect(target)  # sends nothing, but chooses a route
                yield probe.getsockname()[0]


def _listen(is_local: bool, backlog: int) -> tuple[socket.socket, str]:
    if is_local:
        return socket.create_server(("127.0.0.1", 0), backlog=backlog), "127.0.0.1"
    for address in _addresses():
        if not ipaddress.ip_address(address).is_loopback:
            family = socket.AF_INET6 if ":" in address else socket.AF_INET
            return socket.create_server((address, 0), family=family, backlog=backlog), address
    # The name that the others know this machine by leads, here, to its loopback.
    name = os.environ.get("MASTER_ADDR") or socket.gethostname()
    return socket.create_server(("", 0), backlog=backlog), name


class Mesh:
    """One thread at a time may use it."""

    def __init__(self, rendezvous: StoreRendezvous, timeout: float) -> None:
        self._peers: dict[int, socket.socket] = {}
        self._selector = selectors.PollSelector()
        _meshes.add(self)
        try:
            self._connect(rendezvous, timeout)
        except BaseException:
            self.close()
            raise
        self._unsent = dict.fromkeys(self._peers, b"")
        self._unread = dict.fromkeys(self._peers, b"")
        for peer, connection in self._peers.items():
            connection.setblocking(False)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            # A machine that is gone closes nothing.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for option, value in ("TCP_KEEPIDLE", 2), ("TCP_KEEPINTVL", 1), ("TCP_KEEPCNT", 8):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)
            with contextlib.suppress(OSError):
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 10_000)
            self._selector.register(connection, selectors.EVENT_READ, peer)

    def _connect(self, rendezvous: StoreRendezvous, timeout: float) -> None:
        rank, world_size = rendezvous.rank, rendezvous.world_size
        listener, address = _listen(
            len(set(rendezvous.all_gather(machine("net").encode()))) == 1, world_size + 8
        )
        secret = secrets.token_bytes(16)
        with listener:
            card = json.dumps([address, listener.getsockname()[1], secret.hex()]).encode()
            problem = ""
            for peer, theirs in enumerate(rendezvous.all_gather(card)):
                host, port, password = json.loads(theirs)
                if peer <= rank or problem:
                    continue
                try:
                    self._peers[peer] = socket.create_connection((host, port), min(timeout, 30))
                    self._peers[peer].sendall(_GREETING.pack(bytes.fromhex(password), rank))
                except OSError as error:
                    problem = f"rank {rank} cannot connect to rank {peer} at {host!r}: {error}"
            for reported in filter(None, rendezvous.all_gather(problem.encode())):
                raise RuntimeError(f"Group: {reported.decode()}; set GLOO_SOCKET_IFNAME")
            self._accept(listener, secret, rank, time.monotonic() + timeout)

    def _accept(self, listener: socket.socket, secret: bytes, rank: int, deadline: float) -> None:
        """Every lower rank has connected by now, and so may have a stranger."""
        while missing := [peer for peer in range(rank) if peer not in self._peers]:
            if time.monotonic() > deadline:
                raise RuntimeError(f"Group: rank {missing[0]} did not connect")
            listener.settimeout(1)
            with contextlib.suppress(OSError, struct.error), listener.accept()[0] as connection:
                connection.settimeout(5)
                with connection.makefile("rb", buffering=0) as stream:
                    password, peer = _GREETING.unpack(stream.read(_GREETING.size) or b"")
                if hmac.compare_digest(password, secret) and peer in missing:
                    self._peers[peer] = connection.dup()

    def tell(self, news: dict[str, Any], *, can_drop: bool = False) -> None:
        """Sends to every peer, without waiting for one that does not read."""
        line = json.dumps(news).encode() + b"\n"
        for peer in self._peers:
            if not (can_drop and self._unsent[peer]):
                self._unsent[peer] += line
        self._flush()

    def _flush(self) -> None:
        for peer, connection in self._peers.items():
            if unsent := self._unsent[peer]:
                with contextlib.suppress(OSError):
                    self._unsent[peer] = unsent[connection.send(unsent, socket.MSG_NOSIGNAL) :]

    def listen(self, seconds: float) -> Iterator[tuple[int, dict[str, Any] | None]]:
        """What comes within that time, and from whom. None is a connection's end."""
        self._flush()
        for key, _ in self._selector.select(seconds):
            peer = key.data
            try:
                data = self._peers[peer].recv(1 << 16)
            except BlockingIOError:
                continue
            except OSError:
                data = b""
            *lines, self._unread[peer] = (self._unread[peer] + data).split(b"\n")
            yield from ((peer, json.loads(line)) for line in lines)
            if not data:
                self._selector.unregister(key.fileobj)
                self._peers.pop(peer).close()
                yield peer, None

    def close(self) -> None:
        while self._peers:
            self._peers.popitem()[1].close()


def _close_all() -> None:
    for mesh in _meshes:
        mesh.close()


# A data loader's worker would keep its dead parent's connections open.
os.register_at_fork(after_in_child=_close_all)
