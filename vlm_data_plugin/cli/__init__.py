"""The `vlm-stream` command. This package parses the arguments and prints the results, and `report` does the work.

All of these files run in the command's own process:
    main.py              picks the subcommand, and turns errors into exit codes
    config_arguments.py  turns the trainer's config on the command line into a `RunSpec`
    swift_command.py     turns an ms-swift command or config file into a list of flags
    check.py             reports which rows would be fitted or skipped
    compare.py           compares the tensors of the same rows with and without the plugin
    preview.py           shows one row as the model sees it, or lists the rows of one step
    doctor.py            looks for problems in the environment
    register_path.py     prints the path of the file that ms-swift must load

A subcommand is a module with `add_arguments(parser)`, which declares its arguments, and `run(arguments)`, which returns
the exit code. The module's docstring is its help text. A subcommand imports heavy modules only inside `run`, so that
`--help` is fast.
"""
