"""From Python's arguments to a running plan, and back."""
