"""Applies one decorator to all the public methods of a class."""

from collections.abc import Callable
from inspect import isfunction
from typing import Any, TypeVar

C = TypeVar("C", bound=type)


def on_public_methods(decorator: Callable[[Any], object]) -> Callable[[C], C]:
    """Return a class decorator that wraps each public method which the class itself defines."""

    def decorate(cls: C) -> C:
        for name, member in list(vars(cls).items()):
            if isfunction(member) and not name.startswith("_"):
                setattr(cls, name, decorator(member))
        return cls

    return decorate
