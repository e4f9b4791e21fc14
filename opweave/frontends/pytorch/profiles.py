"""Where the time of compiled graphs goes, by kernel."""

import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from opweave.compiler import executables
from opweave.errors import Source
from opweave.runtime.executable import Executable
from opweave.runtime.profile import Event, Profile


@dataclass(eq=False)
class _Recording:
    events: list[Event] = field(default_factory=list)
    schedules: dict[str, str] = field(default_factory=dict)
    prefixes: dict[Executable, str] = field(default_factory=dict)

    def add(self, kind: str, executable: Executable, events: Sequence[Event]) -> None:
        """Each region numbers its own kernels, so their names get a prefix."""
        if executable not in self.prefixes:
            count = sum(prefix.startswith(kind) for prefix in self.prefixes.values())
            self.prefixes[executable] = prefix = f"{kind}{count or ''}/"
            self.schedules |= {prefix + k: x for k, x in executable._linked.program.schedules}
        self.events += [replace(x, kernel=self.prefixes[executable] + x.kernel) for x in events]


recordings: list[_Recording] = []  # Not per thread: autograd has threads of its own.
_timed: weakref.WeakKeyDictionary[Executable, tuple[Executable, list[Event]]]
_timed = weakref.WeakKeyDictionary()


@contextmanager
def profiling() -> Iterator[Profile]:
    """Times each kernel and fallback that runs inside it. The profile is filled in at the end."""
    recordings.append(recording := _Recording())
    try:
        yield (profile := Profile([[]]))
    finally:
        recordings.remove(recording)
    profile._record([recording.events], recording.schedules.items())


def record_call(kind: str, executable: Executable, *args: Any) -> Any:
    """Calls an executable, and times its launches."""
    if executable not in _timed:
        _timed[executable] = executables.timed(executable, events := list[Event]()), events
    timed, events = _timed[executable]
    events.clear()
    results = timed(*args)
    for recording in recordings:
        recording.add(kind, executable, events)
    return results


def record_fallback(name: str, start: int, source: Source | None) -> None:
    event = Event(name, start, time.monotonic_ns(), 0, 0, (source,) if source else ())
    for recording in recordings:
        recording.events.append(event)
