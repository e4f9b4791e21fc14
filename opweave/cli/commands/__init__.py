"""The subcommands of `opweave`. Each imports what it needs only when it runs."""
