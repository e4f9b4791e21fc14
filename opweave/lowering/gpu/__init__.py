"""The GPU back end: one set of schedules in the `gpu` dialect, for SPIR-V and for PTX."""
