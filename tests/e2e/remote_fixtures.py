"""What the tests of URLs share."""

import shutil

import pytest
from harness import Fst, summary
from servers import Unruly, clean_environment, write_wide_model


@pytest.fixture(scope="session")
def wide_original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wide")
    return folder, write_wide_model(folder)


@pytest.fixture
def site(tmp_path):
    """The folder that `server` serves."""
    (tmp_path / "site").mkdir()
    return tmp_path / "site"


@pytest.fixture
def wide(wide_original, site):
    """Puts the wide model at the top of the site, and gives what loading it must give."""
    shutil.copytree(wide_original[0], site, dirs_exist_ok=True)
    return {0: summary(wide_original[1])}


@pytest.fixture
def server(site):
    with Unruly(site) as running:
        yield running


@pytest.fixture
def client(server, tmp_path):
    """fst-load, for which S3 and the hub are `server`."""
    fst = Fst()
    fst.env = clean_environment(tmp_path / "home") | {
        "AWS_ENDPOINT_URL": server.url,
        "HF_ENDPOINT": server.url,
    }
    return fst
