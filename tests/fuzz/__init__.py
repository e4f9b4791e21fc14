"""Random graphs, compared with a reference and with themselves. docs/fuzzing.md has the method."""
