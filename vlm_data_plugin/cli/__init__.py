"""The `vlm-stream` command. It reads arguments and prints; `report` does the work.

All of it runs in the command's own process:
    main.py              picks the subcommand, and turns errors into exit codes
    config_arguments.py  from the trainer's config on the command line to a `RunSpec`
    swift_command.py     an ms-swift command or config file, as flags
    check.py             what would become of every row
    compare.py           the same rows through stock and through the plugin
    preview.py           one row as the model sees it, or the rows of one step
    doctor.py            what is wrong with this environment
    register_path.py     the file that ms-swift is to load

A subcommand is a module with `add_arguments(parser)` and `run(arguments)`, which returns the exit code. Its docstring
is its help text. It imports what is heavy only inside `run`, so that `--help` is quick.
"""
