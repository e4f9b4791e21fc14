"""Emits a kernel by the schedule that was chosen for it."""
