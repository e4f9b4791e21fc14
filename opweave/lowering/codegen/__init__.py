"""What all back ends use to emit code."""
