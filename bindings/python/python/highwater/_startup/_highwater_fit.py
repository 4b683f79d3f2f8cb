"""`highwater fit`, in every Python of its job: the notes for the report, and the way to downloads.

The job has no network. A connection that fails for that reason is asked of `fit` itself, and then carries only requests
that read. So a model can be downloaded, and no tracker or hub is sent the results of kernels that never ran.
"""

import errno
import json
import os
import re
import socket
import ssl
from collections.abc import Callable
from ipaddress import ip_address
from typing import Any, NoReturn
from weakref import WeakKeyDictionary

# As in `fit/trial.rs`.
SETTINGS = json.loads(os.environ["HIGHWATER_FIT"])

# Hugging Face's client asks about a data set's files with a POST.
_READS = re.compile(rb"(GET|HEAD|CONNECT) |POST /api/\S+/paths-info/")
_REQUEST = re.compile(rb"[A-Z]+ \S+ HTTP/1")
_UNREACHABLE = (errno.ENETUNREACH, errno.ECONNREFUSED, errno.EACCES, errno.EADDRNOTAVAIL)
# Names cannot be looked up, so each is given an address from a range that no network uses.
_FIRST_STAND_IN = ip_address("240.0.0.1")

_names: dict[str, str] = {}
# The hosts of the connections to the outside, by their inodes, which stay the same when TLS takes over. With each,
# whether it may be the job's own, and so may speak another protocol than HTTP.
_hosts: dict[int, tuple[str, bool]] = {}
_is_reading: "WeakKeyDictionary[socket.socket, bool]" = WeakKeyDictionary()


def note(**fact: object) -> None:
    """Adds a line to this process's notes, which `fit/notes.rs` reads."""
    with open(os.path.join(SETTINGS["results"], f"{os.getpid()}.jsonl"), "a", encoding="utf-8") as notes:
        notes.write(json.dumps(fact) + "\n")


def start() -> None:
    __import__("_highwater_workers").watch(note)
    if SETTINGS["broker"] is None:
        return
    socket.getaddrinfo = _looking_up(socket.getaddrinfo)
    socket.socket.connect = _connect  # type: ignore[method-assign,assignment]
    for kind in (socket.socket, ssl.SSLSocket):
        for name in ("send", "sendall", "sendmsg", "write"):
            if hasattr(kind, name):
                setattr(kind, name, _guarded(getattr(kind, name)))


def _looking_up(look_up: Callable[..., Any]) -> Callable[..., Any]:
    def getaddrinfo(host: Any, *arguments: object, **keywords: object) -> object:  # noqa: ANN401
        try:
            return look_up(host, *arguments, **keywords)
        except socket.gaierror:
            name = host.decode() if isinstance(host, bytes) else str(host)
            address = next((it for it in _names if _names[it] == name), str(_FIRST_STAND_IN + len(_names)))
            _names[address] = name
            return look_up(address, *arguments, **keywords)

    return getaddrinfo


def _connect(self: socket.socket, address: Any) -> None:  # noqa: ANN401
    is_tcp = self.family in (socket.AF_INET, socket.AF_INET6) and self.type == socket.SOCK_STREAM
    is_path = self.family == socket.AF_UNIX and os.fsdecode(address).startswith("/")
    # Under Landlock, the user's own servers can be reached.
    if is_path and SETTINGS["shares_machine"] and not os.fsdecode(address).startswith(SETTINGS["scratch"]):
        _refuse(os.fsdecode(address))
    try:
        if not is_tcp or address[0] in ("", "localhost", "::1", "0.0.0.0") or address[0].startswith("127."):
            if is_tcp and SETTINGS["shares_machine"]:
                _hosts[os.fstat(self.fileno()).st_ino] = address[0], True
            return super(socket.socket, self).connect(address)
    except OSError as error:
        if not is_tcp or error.errno not in _UNREACHABLE:
            raise
    host = _names.get(address[0], address[0])
    with socket.socket(socket.AF_UNIX) as broker:
        broker.connect(SETTINGS["broker"])
        broker.sendall(f"{address[1]} {host}\n".encode())
        answer, descriptors, _, _ = socket.recv_fds(broker, 1000, 1)
    if not descriptors:
        raise ConnectionRefusedError(errno.ECONNREFUSED, answer.decode())
    timeout = self.gettimeout()
    os.dup2(descriptors[0], self.fileno(), inheritable=False)
    os.close(descriptors[0])
    self.settimeout(timeout)
    _hosts[os.fstat(self.fileno()).st_ino] = host, False


def _refuse(host: str) -> NoReturn:
    note(kept_back=host)
    raise PermissionError(errno.EACCES, f"highwater fit lets its job send nothing to {host}: its results are false")


def _guarded(send: Callable[..., Any]) -> Callable[..., Any]:
    def send_if_it_reads(self: socket.socket, data: Any, *arguments: object) -> object:  # noqa: ANN401
        if _hosts and self.fileno() >= 0 and (known := _hosts.get(os.fstat(self.fileno()).st_ino)):
            if send.__name__ == "sendmsg":
                data = list(data)
            head = bytes((b"".join(data) if isinstance(data, list) else data)[:8192])
            if _REQUEST.match(head):
                _is_reading[self] = bool(_READS.match(head))
            if not _is_reading.get(self, known[1]):
                _refuse(known[0])
        return send(self, data, *arguments)

    return send_if_it_reads
