"""Numba's cache never goes stale, and no frame waits for the compiler."""

import dis
import inspect
import subprocess
import sys
from ast import ImportFrom, parse, walk
from importlib import import_module
from pathlib import Path

import pytest
from numba.core.dispatcher import Dispatcher

import tkdnn_ros

PACKAGE = Path(tkdnn_ros.__file__).parent
MODULES = [
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)
    for path in sorted(PACKAGE.rglob("*.py"))
    if "\n@compiled\n" in path.read_text()
]


def global_names(code):
    names = {each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"}
    return names.union(*(global_names(inner) for inner in code.co_consts if inspect.iscode(inner)))


def names_from_other_modules(source):
    """What a module imports from the package, and the constants that it computes from that."""
    tree = parse(source)
    imports = [node for node in walk(tree) if isinstance(node, ImportFrom) and node.module.startswith("tkdnn_ros")]
    names = {alias.asname or alias.name for node in imports for alias in node.names}
    for node in tree.body:
        targets = getattr(node, "targets", [])
        if targets and names & {getattr(each, "id", None) for each in walk(node.value)}:
            names |= {each.id for target in targets for each in walk(target) if hasattr(each, "id")}
    return names


@pytest.mark.parametrize("name", MODULES)
def test_a_compiled_function_uses_nothing_of_another_module(name):
    module = import_module(name)
    foreign = names_from_other_modules(inspect.getsource(module))
    functions = [each.py_func for each in vars(module).values() if isinstance(each, Dispatcher)]
    own = [each for each in functions if each.__module__ == name]
    assert own and "compiled" in foreign
    assert {each.__name__: used for each in own if (used := global_names(each.__code__) & foreign)} == {}


def test_after_the_warm_up_a_varied_run_compiles_nothing():
    # In a process of its own, since any other test would warm it up.
    command = [sys.executable, "-m", "support.varied_run", *MODULES]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
