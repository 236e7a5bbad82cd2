import pytest


@pytest.fixture(autouse=True)
def _quickly_in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("oarlock_compress._timing.SECONDS", 0)
    monkeypatch.setattr("oarlock_compress._peers.is_installed", lambda: False)
