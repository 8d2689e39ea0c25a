"""The subcommands. Each has `add_arguments(parser)` and `run(args) -> int`."""
