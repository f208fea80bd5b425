"""Every public name has a docstring, and the examples in the docstrings run."""

import doctest
import inspect

import pytest
import torch

import pnode

PUBLIC_OBJECTS = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (pnode, pnode.distributed)
    for name in module.__all__
}


def get_docstrings(name):
    """Return the docstrings of a public object and of the public methods that it defines."""
    value = PUBLIC_OBJECTS[name]
    docstrings = {name: value.__doc__}
    if inspect.isclass(value):
        for member_name, member in vars(value).items():
            is_method = inspect.isroutine(member) or isinstance(member, property)
            if is_method and not member_name.startswith("_"):
                docstrings[f"{name}.{member_name}"] = member.__doc__
    return docstrings


def parse_examples(name):
    """Return a doctest for each docstring of a public object that has examples."""
    parser = doctest.DocTestParser()
    doctests = [
        parser.get_doctest(docstring or "", {"torch": torch, "pnode": pnode}, full_name, None, 0)
        for full_name, docstring in get_docstrings(name).items()
    ]
    return [test for test in doctests if test.examples]


@pytest.mark.parametrize("name", PUBLIC_OBJECTS)
def test_public_name_has_docstring(name):
    docstrings = get_docstrings(name)
    assert [full_name for full_name, docstring in docstrings.items() if not docstring] == []
    # A dataclass without a docstring gets its signature as one.
    assert not docstrings[name].startswith(f"{name.rpartition('.')[2]}(")


@pytest.mark.parametrize("name", [name for name in PUBLIC_OBJECTS if parse_examples(name)])
def test_docstring_examples_give_documented_output(name):
    torch.set_default_dtype(torch.float32)  # As in a user's session.
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS)
    report = []
    for test in parse_examples(name):
        runner.run(test, out=report.append)
    assert runner.failures == 0, "".join(report)
