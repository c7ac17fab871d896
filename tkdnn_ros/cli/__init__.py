"""The `tkdnn` command.

A verb is two functions, and a row in `main.VERBS`. One adds its arguments to a parser. The other runs it and returns
the exit status, and its docstring is the help: a summary line, then an example. It imports what is slow itself, so
that `tkdnn --help` stays quick.
"""
