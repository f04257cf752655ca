"""The imports that have turned out to be hazards, so that the next try stops before them."""

from __future__ import annotations

from typing import Any

from .cache import Cache
from .hazards import Hazard

PART = "stops"


class Stops:
    def __init__(self, cache: Cache, carried: dict[str, Any]) -> None:
        self._cache = cache
        self._remembered = self._read()
        # These hold for this job alone, or could not be stored.
        self.carried = _parse(carried)

    def at(self, place: str) -> list[Hazard]:
        return self._remembered.get(place, []) + self.carried.get(place, [])

    def add(self, place: str, hazard: Hazard, is_lasting: bool) -> None:
        self.carried.setdefault(place, []).append(hazard)
        remembered = self._read()
        if is_lasting and hazard not in remembered.setdefault(place, []):
            remembered[place].append(hazard)
            self._cache.write(PART, remembered)

    def _read(self) -> dict[str, list[Hazard]]:
        return _parse(self._cache.read(PART))


def _parse(stored: dict[str, Any]) -> dict[str, list[Hazard]]:
    try:
        return {
            place: [Hazard(str(what), str(name), *map(bool, flags)) for what, name, *flags in hazards]
            for place, hazards in stored.items()
        }
    except (TypeError, ValueError):
        return {}
