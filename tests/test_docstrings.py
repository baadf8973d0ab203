"""`help()` is enough to use each public class and function, and its example runs."""

import doctest
import inspect

import pytest
from helpers import network, regression

import keras_bookopt as bookopt


def public_names():
    for name in bookopt.__all__:
        item = getattr(bookopt, name)
        if inspect.ismodule(item):
            yield from ((f"{name}.{n}", getattr(item, n)) for n in getattr(item, "__all__", ()))
        elif not (inspect.isclass(item) and issubclass(item, Exception)):
            yield name, item


PUBLIC = dict(public_names())


@pytest.mark.parametrize("name", PUBLIC)
def test_each_argument_is_in_the_signature_and_the_docstring(name):
    text = inspect.getdoc(PUBLIC[name])
    for parameter in inspect.signature(PUBLIC[name]).parameters.values():
        if parameter.kind is parameter.VAR_KEYWORD:
            assert inspect.isclass(PUBLIC[name]), "Only Keras's own arguments may be hidden."
        elif parameter.kind is not parameter.VAR_POSITIONAL:
            assert parameter.name in text.partition("Args:")[2]


@pytest.mark.parametrize("name", PUBLIC)
def test_the_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x, y = regression()
    names = {"bookopt": bookopt, "model": network(bookopt.optimizers.SGD()), "x": x, "y": y}
    exec("import keras, numpy as np", names)
    example = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__, names, name, None, None)
    assert example.examples
    assert not doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example).failed
