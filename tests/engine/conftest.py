import pytest

from tests.support.naive import Naive


@pytest.fixture(scope="session")
def naive(tiny_folder):
    return Naive(tiny_folder)
