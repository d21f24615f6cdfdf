"""Libraries that take their options from environment variables get them for one block alone."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager


@contextmanager
def environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            os.environ.pop(name, None)
        os.environ.update(before)


def unless_set(defaults: Mapping[str, str]) -> dict[str, str]:
    """A variable that the user has set wins."""
    return {name: os.environ.get(name, value) for name, value in defaults.items()}
