"""`tkdnn demo`."""
