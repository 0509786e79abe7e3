"""The command line, one file for each command. Each has `configure(parser)` and `async run(arguments)`."""
