"""When to read a replica, and how much of it. A release still needs new readings of all replicas.

A drain needs every replica clear. So while one replica holds it, only that one is *watched*, and the rest
are left to the *sweep*, a slow reading of everything. When the watched one lets go, the others are asked.
"""

import hashlib
import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from drainer.core.track import ServerTrack, Track

# HAProxy spends about 23 ms on a megabyte of `show stat`, and an exec stream's relays several times that.
# Sweeps may draw this many bytes a second from a replica, and routine readings as many again.
_BYTES_A_SECOND = 150_000
# A drain needs a whole reading as it begins, which should not hold up the cheap ones that follow.
_WHOLE_BYTES_A_SECOND = 900_000
_SHORTEST_SWEEP = 0.5
# No replica's own size delays its sweep for longer.
_LONGEST_SWEEP = 30.0
# Sweeps that no drain needs only look for drift. All replicas share this rate, about 3% of drainer's core.
_IDLE_BYTES_A_SECOND = 1_000_000
# A few drains wait at most this long for a routine reading, however large.
_LONGEST_ROUTINE = 0.5
# More make every reading a large one, and must leave the time to release them. So each adds to the limits.
_CROWD = 200
_DELAY_A_DRAIN, _WHOLE_DELAY_A_DRAIN, _LONGEST_IN_A_CROWD = 0.0025, 0.01, 5.0
_SWEEP_A_DRAIN = 0.025
# Two readings must be apart to be two samples. With many drains, a longer pause lets them share readings.
_SHORTEST_PAUSE, _LONGEST_PAUSE, _PAUSE_A_DRAIN = 0.02, 0.1, 0.0005
_MOST_STRETCH = 5


def stretch(drains: int) -> float:
    """How many times longer to pause between looks at every drain, so that a crowd's cost little more."""
    return min(max(drains / _CROWD, 1), _MOST_STRETCH)


def rest(drains: int) -> float:
    """Seconds after any reading, before even one that a release waits for."""
    return min(max(drains * _PAUSE_A_DRAIN, _SHORTEST_PAUSE), _LONGEST_PAUSE)


def _holds(track: Track) -> bool:
    return bool(track.routed or track.sessions)


@dataclass(slots=True)
class Watch:
    """Which replica one drain watches."""

    track: Track | None = None
    _rank: bytes = b""

    def update(self, track: ServerTrack) -> bool:
        """Take in a fresh reading. True if it ends the watch, so that the other replicas must be asked."""
        if not _holds(track):
            return self.drop(track)
        # The drains of one backend agree on a replica and share its reading. Backends spread evenly.
        rank = hashlib.sha256(f"{track.backend}/{track.replica}".encode()).digest()
        if self.track is None or rank < self._rank:
            self.track, self._rank = track, rank
        return False

    def drop(self, track: Track) -> bool:
        """True if that was the watched one."""
        watched = track is self.track
        if watched:
            self.track = None
        return watched

    def spares(self, track: Track) -> bool:
        """The track can wait for the sweep. One that may need a write, or is settling, cannot."""
        if self.track is None or track is self.track or not isinstance(track, ServerTrack):
            return False
        return not (track.routed or track.needs_recount) and bool(track.sessions or track.clear_since)


@dataclass(slots=True)
class Pace:
    """The earliest moment for each kind of reading of one replica."""

    idle: float  # between sweeps, with nothing draining
    routine_at: float = 0.0
    swept: float = 0.0  # when the last sweep began
    _sweep_cost: float = 0.0
    wanted: bool = False  # a report waits for a sweep, so the replica's size does not delay the next
    _turn: float = 0.0  # among all replicas' idle sweeps
    _first_swept: float = math.inf

    @property
    def _due(self) -> float:
        """Its next idle sweep, were it the only replica."""
        return self.swept + max(min(self._sweep_cost, _LONGEST_SWEEP), self.idle)

    @property
    def _share(self) -> float:
        """How many seconds of the shared rate a sweep takes."""
        return self._sweep_cost * _BYTES_A_SECOND / _IDLE_BYTES_A_SECOND

    @property
    def _need(self) -> float:
        """What part of the shared rate it would take, were it the only replica."""
        return self._share / (self._due - self.swept)

    def sweep_at(self, *, draining: bool, drains: int = 0) -> float:
        if draining:
            longest = max(min(drains * _SWEEP_A_DRAIN, _LONGEST_SWEEP), self.idle)
            return self.swept + min(max(self._sweep_cost, _SHORTEST_SWEEP), longest)
        if self.wanted:
            return self.swept + self.idle
        # A new leader can excuse no silent fleet until it has swept that fleet again, so it does so soon.
        settled = self.swept - self._first_swept >= _LONGEST_SWEEP
        return max(self._due, self._turn) if settled else self._due

    def read_routinely(self, began: float, received: int, *, whole: bool, drains: int = 0) -> None:
        rate = _WHOLE_BYTES_A_SECOND if whole else _BYTES_A_SECOND
        each = _WHOLE_DELAY_A_DRAIN if whole else _DELAY_A_DRAIN
        longest = min(_LONGEST_ROUTINE + max(drains - _CROWD, 0) * each, _LONGEST_IN_A_CROWD)
        self.routine_at = began + min(received / rate, longest)

    def took(self, began: float, ended: float, drains: int) -> None:
        """A slow reading for many drains shows overload, so as long again is left to other work."""
        if drains > _CROWD and ended - began > _LONGEST_ROUTINE:
            self.routine_at = max(self.routine_at, ended + min(ended - began, _LONGEST_IN_A_CROWD))

    def read_everything(self, began: float, received: int) -> None:
        self.swept, self._sweep_cost = began, received / _BYTES_A_SECOND
        self.wanted, self._first_swept = False, min(self._first_swept, began)


def share_idle_rate(paces: Collection[Pace]) -> None:
    """After any sweep, give these idle replicas their turns at the next.

    Each gets an even part of the rate, or what it needs if that is less. Those of a size, within a factor
    of two, pool their parts and queue together, so that no small one waits behind a large one.
    """
    queues: dict[int, list[Pace]] = defaultdict(list)
    parts: dict[int, float] = defaultdict(float)
    by_need = sorted((pace for pace in paces if pace._share), key=lambda pace: pace._need)
    for served, pace in enumerate(by_need):
        _, size = math.frexp(pace._share)
        queues[size].append(pace)
        parts[size] += min(pace._need, (1 - sum(parts.values())) / (len(by_need) - served))
    for size, queue in queues.items():
        _take_turns(queue, parts[size] / sum(parts.values()))


def _take_turns(queue: Collection[Pace], part: float) -> None:
    free_at = max(pace.swept + pace._share / part for pace in queue)
    for pace in sorted(queue, key=lambda pace: pace._due):
        pace._turn = max(pace._due, free_at)
        free_at = pace._turn + pace._share / part
