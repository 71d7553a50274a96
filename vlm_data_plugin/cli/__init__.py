"""The `vlm-stream` command, one module for each subcommand."""
