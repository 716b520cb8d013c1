"""scripts/test-engines.sh installs what these tests need, and runs them."""

from pathlib import Path

import pytest
import tomllib


@pytest.fixture(scope="session", autouse=True)
def entry_points(tmp_path_factory):
    """The build tree's package is not installed, so this declares its entry points as its wheel does."""
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    folder = tmp_path_factory.mktemp("installed") / "fst_load-0.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_text("Name: fst-load\nVersion: 0\n")
    lines = []
    for group, points in project["entry-points"].items():
        lines += [f"[{group}]", *(f"{name} = {target}" for name, target in points.items())]
    (folder / "entry_points.txt").write_text("\n".join(lines))
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder.parent)
        yield folder.parent


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Gives a model_type's folder, which tests share and must not change."""
    from architectures import write_checkpoint

    folders = {}

    def folder_of(model_type):
        if model_type not in folders:
            folders[model_type] = write_checkpoint(tmp_path_factory.mktemp(model_type), model_type)
        return folders[model_type]

    return folder_of
