"""How a long job tells its caller how far it is."""

from collections.abc import Callable

Report = Callable[[str, int, int | None], None]
"""Takes a step's name, how much of it is done, and its total if that is known."""
