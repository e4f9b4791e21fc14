"""Stand-ins, simulators and emulators for the hardware that is not here."""
