import pytest

from tests.quantisers.reference import Reference


@pytest.fixture(scope="session")
def reference(tiny_folder):
    return Reference(tiny_folder)
