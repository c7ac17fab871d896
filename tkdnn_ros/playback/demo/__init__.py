"""The work behind `tkdnn demo`, which sends pictures through a real detector node."""
