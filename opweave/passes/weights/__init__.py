"""Work on weights that is done once, ahead of every call."""
