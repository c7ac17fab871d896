"""Keeps a large table of cases from slowing the default run."""

from itertools import product

import pytest


def some_of(share, **axes):
    """Parametrises a test by all combinations, of which one in `share` is in the default run, and the rest are `slow`.

    An axis is a list of values, or a dictionary of them by name. The default ones lie on diagonals, so that each value
    of each axis takes part where there are enough.
    """
    named = [each if isinstance(each, dict) else {_name(value): value for value in each} for each in axes.values()]
    cases = []
    for choice in product(*(enumerate(axis.items()) for axis in named)):
        places, items = zip(*choice, strict=True)
        names, values = zip(*items, strict=True)
        name = "-".join(names)
        marks = [pytest.mark.slow] if sum(places) % share else []
        cases.append(pytest.param(*values, id=name, marks=marks))
    return pytest.mark.parametrize(tuple(axes), cases)


def _name(value):
    return "-".join(map(str, value)) if isinstance(value, tuple) else str(value)
