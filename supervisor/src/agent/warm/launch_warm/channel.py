"""The socket to the agent. A message is a length and then JSON, and may carry descriptors."""

from __future__ import annotations

import array
import json
import os
import select
import socket
from typing import Any

LENGTH_SIZE = 4
MOST_DESCRIPTORS = 64


class Channel:
    def __init__(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        self._socket = socket.socket(fileno=descriptor)
        # A library may have set a default time-out.
        self._socket.setblocking(True)

    def fileno(self) -> int:
        return self._socket.fileno()

    def close(self) -> None:
        self._socket.close()

    def has_message(self, timeout: float | None) -> bool:
        """Also true once the agent has closed its end."""
        return bool(select.select([self._socket], [], [], timeout)[0])

    def receive(self) -> tuple[dict[str, Any], list[int]]:
        """Raises `EOFError` once the agent has closed its end."""
        descriptors = array.array("i")
        room = socket.CMSG_SPACE(MOST_DESCRIPTORS * descriptors.itemsize)
        first, attached, _, _ = self._socket.recvmsg(1, room)
        for _, _, data in attached:
            descriptors.frombytes(data)
        length = int.from_bytes(first + self._read(LENGTH_SIZE - len(first)), "little")
        return json.loads(self._read(length)), list(descriptors)

    def send(self, **message: object) -> None:
        body = json.dumps(message).encode()
        self._socket.sendall(len(body).to_bytes(LENGTH_SIZE, "little") + body)

    def _read(self, size: int) -> bytes:
        data = self._socket.recv(size, socket.MSG_WAITALL)
        if len(data) < size:
            raise EOFError
        return data
