import pytest

from tests.environments.index import Index


@pytest.fixture
def index(tmp_path, monkeypatch):
    """It has apple 1.0 and 2.0, and berry, which needs apple. uv can reach no other."""
    with Index(tmp_path / "index") as index:
        index.add("apple", "1.0")
        index.add("apple", "2.0")
        index.add("berry", requires=["apple"])
        monkeypatch.setenv("UV_DEFAULT_INDEX", index.url)
        monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "uv"))
        monkeypatch.setenv("UV_NO_CONFIG", "1")
        yield index


@pytest.fixture
def project(tmp_path, monkeypatch):
    (folder := tmp_path / "project").mkdir()
    monkeypatch.chdir(folder)
    return folder
