"""Finds bytes of shared memory that two threads use with no barrier between, if one writes."""

import numpy as np

NOBODY, SEVERAL = -1, -2


class Races:
    """Who has read and written each byte since its block's last barrier.

    `where` has a row of bytes for each of `threads`.
    """

    def __init__(self, groups, shared_bytes):
        self.users = np.full((2, groups, shared_bytes), NOBODY, np.int32)
        self.readers, self.writers = self.users.reshape(2, groups * shared_bytes)

    def barrier(self, blocks):
        self.users[:, blocks] = NOBODY

    def read(self, where, threads=SEVERAL):
        own = np.broadcast_to(np.transpose([threads]), where.shape)
        assert _is_free(self.writers[where], own), "a race: a read of another thread's write"
        before = self.readers[where]
        self.readers[where] = own
        is_shared = (self.readers[where] != own) | (before != NOBODY) & (before != own)
        self.readers[where[is_shared]] = SEVERAL

    def write(self, where, threads):
        own = threads[:, None]
        assert _is_free(self.readers[where], own), "a race: a write of what another thread reads"
        before = self.writers[where]
        self.writers[where] = own
        assert _is_free(before, own) and _is_free(self.writers[where], own), "a race: two writes"


def _is_free(users, own):
    return ((users == NOBODY) | (users == own)).all()
