"""The `tkdnn` command."""
