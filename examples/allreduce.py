"""Sums rank+1 over all ranks, through sockets and the variables that launch sets.

    launch --nproc-per-node 4 examples/allreduce.py

Rank 0 listens on MASTER_PORT, adds up what the others send, and sends the total back.
"""

from __future__ import annotations

import os
import socket
import sys
import time
from contextlib import ExitStack

TIMEOUT_SECONDS = 60


def send(peer: socket.socket, value: int) -> None:
    peer.sendall(value.to_bytes(8, "big"))


def receive(peer: socket.socket) -> int:
    peer.settimeout(TIMEOUT_SECONDS)
    with peer.makefile("rb") as stream:
        data = stream.read(8)
    if len(data) < 8:
        raise ConnectionError("a rank left before the sum was done")
    return int.from_bytes(data, "big")


def collect(value: int, size: int, address: tuple[str, int]) -> int:
    """Rank 0's part."""
    family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
    with ExitStack() as sockets:
        # On every interface: a host's own name often resolves to loopback there.
        server = sockets.enter_context(socket.create_server(("", address[1]), family=family))
        server.settimeout(TIMEOUT_SECONDS)
        peers = [sockets.enter_context(server.accept()[0]) for _ in range(size - 1)]
        total = value + sum(receive(peer) for peer in peers)
        for peer in peers:
            send(peer, total)
    return total


def contribute(value: int, address: tuple[str, int]) -> int:
    """Every other rank's part."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while True:
        try:
            master = socket.create_connection(address, TIMEOUT_SECONDS)
            break
        except ConnectionRefusedError:
            # Rank 0 may not be listening yet.
            if time.monotonic() > deadline:
                raise
            time.sleep(0.01)
    with master:
        send(master, value)
        return receive(master)


def main() -> None:
    try:
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    except KeyError as name:
        sys.exit(f"{name} is not set\nhint: launch --nproc-per-node 4 {sys.argv[0]}")
    total = collect(rank + 1, size, address) if rank == 0 else contribute(rank + 1, address)
    # One write, so that the line stays whole under any launcher.
    sys.stdout.write(f"rank {rank} of {size}: the sum is {total}\n")


if __name__ == "__main__":
    main()
