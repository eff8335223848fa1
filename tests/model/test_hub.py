"""Downloads through the real client, from a stand-in for the hub on loopback."""

import hashlib
import http.server
import json
import shutil
import threading

import huggingface_hub.constants
import pytest
from safetensors.numpy import load_file, save_file
from tiny_models import build_model

from mtgrpo_jax import UserError
from mtgrpo_jax.model.files.source import find_model

NAME, COMMIT, TOKEN = "someone/model", "a" * 40, "hf_madeUpForThisTest"
GATED = {"X-Error-Code": "GatedRepo", "X-Error-Message": f"Access to model {NAME} is restricted."}


class StandIn(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        path, folder = self.path.partition("?")[0], self.server.folder
        self.server.asked.append(path)
        file = folder / path.rpartition("/")[2]
        if self.server.refusal and path.endswith(self.server.refused):
            self.answer(*self.server.refusal)
        elif "/tree/" in path:
            files = [{"type": "file", "path": f.name, "size": f.stat().st_size, "oid": "0"} for f in folder.iterdir()]
            self.answer(200, {}, json.dumps(files).encode())
        elif file.is_file():
            body = file.read_bytes()
            self.answer(200, {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(body).hexdigest()}, body)
        else:
            self.answer(404, {"X-Repo-Commit": COMMIT, "X-Error-Code": "EntryNotFound"})

    do_HEAD = do_GET

    def answer(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tiny_model, tmp_path, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), StandIn) as server:
        server.folder = shutil.copytree(tiny_model("qwen2"), tmp_path / "served")
        server.asked, server.refusal, server.refused = [], None, ""
        url = f"http://127.0.0.1:{server.server_port}"
        constants = {"ENDPOINT": url, "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}"}
        constants |= {"HF_HUB_CACHE": str(tmp_path / "cache"), "HF_TOKEN_PATH": str(tmp_path / "token")}
        for name, value in (constants | {"HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_TELEMETRY": True}).items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("refused", ["config.json", "model.safetensors"])
@pytest.mark.parametrize(
    ("status", "headers", "token", "message"),
    [
        (401, GATED, "", "401, Access to model .* is restricted. The model is gated.* No token was sent: set HF_TOKEN"),
        (403, GATED, TOKEN, "403, .* The model is gated: ask for access.* The token in HF_TOKEN"),
        (401, {"X-Error-Message": "Invalid username or password."}, "", "No model has that name, or it is private"),
        (401, {"X-Error-Message": "Invalid credentials in Authorization header"}, TOKEN, "Invalid cred.* has expired"),
        (403, {"X-Error-Message": "Please enable access to public gated repositories"}, TOKEN, "Please enable access"),
    ],
)
def test_a_refusal_keeps_its_cause_and_hides_the_token(hub, monkeypatch, refused, status, headers, token, message):
    monkeypatch.setenv("HF_TOKEN", token)
    hub.refusal, hub.refused = (status, headers), refused
    with pytest.raises(UserError, match=message) as raised:
        find_model(NAME).weight_files()
    assert TOKEN not in str(raised.value)


@pytest.mark.parametrize(
    ("file", "message"), [("config.json", "404.* The file was config.json"), ("model.safetensors", "has no model.safe")]
)
def test_a_missing_file_is_named(hub, file, message):
    (hub.folder / file).unlink()
    with pytest.raises(UserError, match=message):
        find_model(NAME).weight_files()


def test_a_quantised_model_is_refused_before_its_weights_are_downloaded(hub):
    (hub.folder / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    with pytest.raises(UserError, match=r"quantised \(NVFP4"):
        find_model(NAME).weight_files()
    assert not [path for path in hub.asked if path.endswith(".safetensors")]


def test_shards_are_downloaded_when_first_asked_for_and_only_then(hub, tmp_path):
    hub.folder = build_model(tmp_path / "shards", "qwen2", shard_size="100KB")
    source = find_model(NAME)
    assert not source.has_weights
    assert {path.name for path in source.weight_files()} == {path.name for path in hub.folder.glob("*.safetensors")}
    hub.asked.clear()
    assert source.fingerprint() == find_model(str(hub.folder)).fingerprint()
    assert hub.asked == []


def test_a_tied_config_with_another_head_is_refused_with_a_folder_that_loads_untied(hub):
    tensors = load_file(hub.folder / "model.safetensors")
    save_file(tensors | {"lm_head.weight": -tensors["model.embed_tokens.weight"]}, hub.folder / "model.safetensors")
    with pytest.raises(UserError, match="differs from its embedding") as raised:
        find_model(NAME).weight_files()
    source = find_model(str(raised.value).rpartition("in place of the name: ")[2])
    assert source.weight_files() and not source.architecture.tied_head


def test_offline_a_model_loads_without_the_files_that_we_do_not_read(hub, monkeypatch):
    unread = ["all_results.json", "trainer_state.json", "merges.txt", "preprocessor_config.json"]
    for name in unread:
        (hub.folder / name).write_text("{}")
    folder = huggingface_hub.snapshot_download(NAME, revision=COMMIT, ignore_patterns=unread)
    huggingface_hub.hf_hub_download(NAME, "config.json")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    source = find_model(NAME)
    assert str(source.folder) == folder and source.weight_files() and source.tokenizer().vocab_size

    (source.folder / "generation_config.json").unlink()  # it has the stop ids
    with pytest.raises(UserError, match="the hub does not give it"):
        find_model(NAME)
