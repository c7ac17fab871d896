"""One module a verb, with `add_arguments(parser)` and `run(args) -> exit status`.

Its docstring is its help: a summary line, then an example. It imports what is slow inside `run`,
so that `tkdnn --help` stays quick.
"""
