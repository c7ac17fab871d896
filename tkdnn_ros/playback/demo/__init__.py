"""The work behind `tkdnn demo`, which sends images through a real detector node."""
