"""Types, values and blocks, and how an op is defined. It imports no op."""
