"""Gives each forked rank its own random numbers, wherever a cold rank would have its own.

A generator that a library has seeded on purpose is left alone: cold ranks agree on it too.
"""

from __future__ import annotations

import gc
import os
import random
import sys
import weakref
from typing import Any

from . import origins

_module: Any = random


class Generators:
    def __init__(self) -> None:
        self._unseeded: weakref.WeakSet[random.Random] = weakref.WeakSet([_module._inst])
        self._entropy: set[int] = set()
        self._first_torch_seed: int | None = None
        self._originals = random.Random.seed, random.seed, _module._urandom
        self._numpy: list[Any] = []
        self._state: Any = None
        self._modules_when_searched = 0

    def start(self) -> None:
        original_seed, _, original_urandom = self._originals

        def seed(generator: random.Random, a: Any = None, version: int = 2) -> None:
            (self._unseeded.add if a is None else self._unseeded.discard)(generator)
            original_seed(generator, a, version)

        # numpy seeds its generators through this.
        def urandom(size: int) -> bytes:
            data: bytes = original_urandom(size)
            self._entropy.add(int.from_bytes(data, "big"))
            return data

        _module.Random.seed, _module._urandom = seed, urandom
        _module.seed = _module._inst.seed

    def stop(self) -> None:
        _module.Random.seed, _module.seed, _module._urandom = self._originals

    def notice_torch(self) -> None:
        """Called at every import, to see PyTorch's seed before a library can set it."""
        if self._first_torch_seed is None and _torch():
            self._first_torch_seed = _torch().initial_seed()

    def before_fork(self) -> None:
        self._state = random.getstate()
        base: Any = _find("numpy.random", "BitGenerator")
        if base and self._modules_when_searched != len(sys.modules):
            self._modules_when_searched = len(sys.modules)
            kinds = set(base.__subclasses__())
            self._numpy = [it for it in gc.get_objects() if type(it) in kinds]

    def after_fork(self) -> None:
        # Python has reseeded this one, whether or not a library had seeded it.
        random.setstate(self._state)
        for generator in list(self._unseeded):
            generator.seed()
        for bits in self._numpy:
            entropy = getattr(bits._seed_seq, "entropy", None)
            if isinstance(entropy, int) and entropy in self._entropy:
                bits.__init__()
        if _torch() and _torch().initial_seed() == self._first_torch_seed:
            _torch().seed()
        current_process = _find("multiprocessing.process", "current_process")
        if current_process:
            current_process().authkey = os.urandom(len(current_process().authkey))


def global_states() -> dict[str, object]:
    """The states of the generators that a program seeds."""
    states: dict[str, object] = {"random": random.getstate()}
    numpy_state = _find("numpy.random", "get_state")
    if numpy_state:
        states["numpy"] = [getattr(it, "tobytes", it.__repr__)() for it in numpy_state()]
    if _torch() and _find("torch", "manual_seed"):
        states["torch"] = _torch().get_state().tolist()
    return states


def _find(module: str, name: str) -> Any:
    return origins.attributes(sys.modules.get(module)).get(name)


def _torch() -> Any:
    return _find("torch._C", "default_generator")
