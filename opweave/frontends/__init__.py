"""Ways in from other frameworks. Each is a client of the public `dsl`."""
