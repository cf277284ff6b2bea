"""Models on the hub, through its own client and a server of the test's."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
from huggingface_hub import constants

from runtime import LLM
from tests.support import assert_same_results, mixed_workload, write_checkpoint

NAME, COMMIT = "someone/model", "c0" * 20
WORKLOAD = mixed_workload(2)


def handler_for(folder):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            files = {path.name: path.read_bytes() for path in folder.iterdir()}
            route = self.path.partition("?")[0]
            if "/tree/" in route:
                listing = [{"type": "file", "path": name, "size": len(files[name]), "oid": COMMIT} for name in files]
                body = json.dumps(listing).encode()
            elif route.startswith("/api/"):
                body = json.dumps({"id": NAME, "sha": COMMIT}).encode()
            else:
                body = files.get(route.rpartition("/")[2])
            self.send_response(404 if body is None else 200)
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header(
                *("X-Error-Code", "EntryNotFound") if body is None else ("ETag", hashlib.sha1(body).hexdigest())
            )
            self.send_header("Content-Length", str(len(body or b"")))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body or b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    return Handler


@pytest.fixture
def repository(tiny, tmp_path, monkeypatch):
    """The folder that the hub serves as NAME. The cache starts empty."""
    folder = shutil.copytree(tiny, tmp_path / "repository")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler_for(folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield folder
        server.shutdown()


def assert_it_loads_as(llm):
    with LLM(NAME) as from_the_hub:
        assert_same_results(from_the_hub.generate(*WORKLOAD), llm.generate(*WORKLOAD))


def test_one_file_overrules_an_index_that_was_left_over(repository, llm, tmp_path):
    write_checkpoint(tmp_path / "older", shard_size="100KB", seed=1)
    shutil.copy(tmp_path / "older/model.safetensors.index.json", repository)
    assert_it_loads_as(llm)


def test_shards_load_online_and_then_offline(repository, llm, monkeypatch):
    (repository / "model.safetensors").unlink()
    write_checkpoint(repository, shard_size="300KB")
    assert_it_loads_as(llm)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_it_loads_as(llm)


def test_offline_the_files_that_transformers_cached_are_enough(repository, llm, monkeypatch):
    (repository / "trainer_state.json").write_text("{}")
    huggingface_hub.snapshot_download(NAME, ignore_patterns="trainer_state.json")  # which also caches the listing
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_it_loads_as(llm)
