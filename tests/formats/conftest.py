import pytest

from tests.formats import large


@pytest.fixture(scope="session")
def manifests(tmp_path_factory):
    return large.write_manifests(tmp_path_factory.mktemp("manifests"))
