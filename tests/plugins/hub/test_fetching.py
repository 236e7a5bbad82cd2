"""Names on the Hub, against a stand-in for it on this machine."""

import hashlib
import http.server
import json
import socket
import threading
from pathlib import Path

import pytest

import oarlock
from hub_helpers import command, text_model
from oarlock_hub._loading.repository import Repository

COMMITS = {"main": "a" * 40, "v1": "b" * 40}
FILES = {"config.json": b"{}", "vocab.txt": b"a", "modeling.py": b"raise SystemExit", "onnx/model.onnx": b"x"}
REFUSALS = {"gated": (403, "GatedRepo"), "unknown": (404, "RepoNotFound"), "bare": (404, "EntryNotFound")}


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        is_api = self.path.startswith("/api/models/")
        _, name, action, revision, *file = (
            self.path.removeprefix("/api/models").partition("?")[0].split("/")[1:]
        )
        commit = revision if revision in COMMITS.values() else COMMITS.get(revision)
        if name != "model" or commit is None:
            status, code = REFUSALS.get(name, (403, "") if name == "barred" else (404, "RevisionNotFound"))
            return self.answer(status, b"{}", {"X-Error-Code": code})
        if action == "tree":
            listing = [
                {"type": "file", "path": one, "size": len(FILES[one]), "oid": tag(one)} for one in FILES
            ]
            return self.answer(200, json.dumps(listing).encode(), {})
        if is_api:
            info = {"id": "some/model", "sha": commit, "siblings": [{"rfilename": one} for one in FILES]}
            return self.answer(200, json.dumps(info).encode(), {})
        return self.answer(200, FILES["/".join(file)], {"X-Repo-Commit": commit, "ETag": tag("/".join(file))})

    do_HEAD = do_GET

    def answer(self, status, body, headers):
        self.send_response(status)
        for key, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    def log_message(self, *_):
        pass


def tag(name):
    return hashlib.sha1(b"blob %d\0%s" % (len(FILES[name]), FILES[name])).hexdigest()


@pytest.fixture
def point_at(monkeypatch, tmp_path):
    from huggingface_hub import close_session, constants

    def point_at(port):
        endpoint = f"http://127.0.0.1:{port}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )

    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda _: None)
    close_session()
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        point_at(server.server_port)
        yield point_at
        server.shutdown()
    close_session()


def test_files_come_from_one_commit_and_code_is_never_fetched(point_at):
    for revision, commit in [(None, "a" * 40), ("v1", "b" * 40)]:
        repository = Repository.on_hub("some/model", revision)
        assert (repository.commit, repository.weights()) == (commit, None)
        assert repository.published_onnx().read_bytes() == b"x"
    assert list(Path("cache").rglob("*.py")) == []


@pytest.mark.parametrize(
    ("name", "revision", "message"),
    [
        ("unknown", None, "the Hub has no such model"),
        ("gated", None, "is gated; accept its terms"),
        ("model", "v2", "has no revision v2"),
        ("bare", None, "has no config.json"),
        ("barred", None, "refused it with HTTP 403"),
    ],
)
def test_each_refusal_has_its_own_message(point_at, name, revision, message):
    with pytest.raises(OSError, match=message):
        Repository.on_hub(f"some/{name}", revision)


def test_without_a_network_only_the_cache_serves(point_at):
    fetched = Repository.on_hub("some/model", None)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        point_at(deaf.getsockname()[1])
        assert Repository.on_hub("some/model", None) == fetched
        with pytest.raises(ConnectionError, match="the Hub cannot be reached"):
            Repository.on_hub("some/model", "v1")


@pytest.mark.parametrize("path", ["some/model.onnx", "model.pt", "./model", "a/b/c", Path("some/model")])
def test_a_missing_file_is_not_taken_for_a_name(path):
    with pytest.raises(FileNotFoundError, match="does not exist"):
        oarlock.compress(path, recipe="int8")


def test_a_missing_package_names_the_extra(monkeypatch):
    monkeypatch.setattr("oarlock_hub._loading.sources.FOR_LOADING", ["no_such_package"])
    assert "pip install 'oarlock[hub]'" in command("inspect some/model", 1).stderr


def test_a_plugin_offers_its_own_source(oarlock_plugins):
    class Shelf:
        name, file = "the shelf's", None

        def load(self):
            return text_model("text-classification")

        @oarlock.hookimpl
        def oarlock_model_source(self, model):
            return self if model == "shelf/first" else None

    oarlock_plugins.register(Shelf())
    assert (
        json.loads(command("compress shelf/first --recipe int8 -o a.oarlock --json").stdout)["model"]
        == "the shelf's"
    )
    assert oarlock.pipeline("shelf/first")("bad")[0]["label"] == "NEGATIVE"
