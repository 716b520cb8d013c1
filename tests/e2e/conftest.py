import pytest
from harness import Fst
from remote_fixtures import client, server, site, wide, wide_original  # noqa: F401
from saving import write_model


@pytest.fixture(scope="session")
def fst():
    return Fst()


@pytest.fixture
def model(tmp_path):
    """A small Llama. Modules that need another define their own."""
    return write_model(tmp_path / "model")


@pytest.fixture
def out(tmp_path):
    """Where to save: a folder that does not exist yet, in a parent of its own."""
    return tmp_path / "place" / "out"
