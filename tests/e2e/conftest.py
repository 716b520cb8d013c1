import pytest
from harness import Fst


@pytest.fixture(scope="session")
def fst():
    return Fst()
