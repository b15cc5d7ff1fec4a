"""The hub's real client against a stand-in on loopback, and the types of a weights file."""

import hashlib
import json
import struct
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import huggingface_hub.constants
import numpy as np
import pytest

from official.bert import load_pretrained
from official.utils import InputError, hub_files
from tests import bert

COMMIT = "c" * 40


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves a tiny BERT as lab/bert, and yields the paths that were asked for."""
    folder, asked = bert.write_hugging_face(tmp_path / "model"), []

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            asked.append(self.path)
            _, _, model, _, revision, name = self.path.split("/")
            faults = [
                (model == "gated", 401, "GatedRepo"),
                (model != "bert", 401, "RepoNotFound"),
                (revision not in ("main", COMMIT), 404, "RevisionNotFound"),
                (name == "blocked.json", 403, ""),
                (not (folder / name).exists(), 404, "EntryNotFound"),
            ]
            status, code = next((each[1:] for each in faults if each[0]), (200, ""))
            content = (folder / name).read_bytes() if status == 200 else b""
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            return content

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *arguments):
            pass

    server = HTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}"
    for name, value in {
        "ENDPOINT": url,
        "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_TELEMETRY": True,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
    }.items():
        monkeypatch.setattr(huggingface_hub.constants, name, value)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(hub_files, "_commits", {})
    yield asked
    server.shutdown()
    server.server_close()


def test_files_come_from_one_commit_and_an_outage_is_no_missing_file(hub):
    assert hub_files.is_hub_model("some/model@refs/pr/1")
    assert hub_files.find("lab/bert@main", "absent.json") is None
    with pytest.raises(InputError, match="the Hugging Face hub gave no blocked.json"):
        hub_files.find("lab/bert@main", "blocked.json")
    revisions = {path.split("/")[-1]: path.split("/")[-2] for path in hub}
    assert revisions == {"config.json": "main", "absent.json": COMMIT, "blocked.json": COMMIT}


def test_offline_a_model_is_what_was_downloaded_of_it(hub, monkeypatch, log):
    for name in ("config.json", "vocab.txt", "model.safetensors"):
        huggingface_hub.hf_hub_download("lab/bert", name)
    hub.clear()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert load_pretrained("lab/bert") and not hub
    assert log.text.count("special_tokens_map.json is not cached, so lab/bert is read without") == 1
    with pytest.raises(InputError, match="HF_HUB_OFFLINE is set. Run `hf download`"):
        load_pretrained("lab/other")


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("lab/gated", "is gated. Accept its terms on its page, and set HF_TOKEN"),
        ("lab/brt", "no public model has that name"),
        ("lab/bert@v9", "no such branch, tag or commit"),
    ],
)
def test_a_refusal_says_what_to_do(hub, name, advice):
    with pytest.raises(InputError, match=advice):
        load_pretrained(name)


def read_one(folder, dtype, data, count=1, config="{}"):
    entry = {"dtype": dtype, "shape": [count], "data_offsets": [0, len(data)]}
    header = json.dumps({"w": entry}).encode()
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + data)
    (folder / "config.json").write_text(config)
    return hub_files.read_tensors(str(folder))["w"]


def test_every_real_type_of_a_weights_file_is_read(tmp_path):
    codes = {"I8": "b", "I16": "h", "I32": "i", "I64": "q", "F16": "e", "F32": "f", "F64": "d"}
    cases = {name: (struct.pack(f"<{code}", -2), -2) for name, code in codes.items()}
    cases |= {f"U{8 * size}": (b"\xff" * size, 256.0**size - 1) for size in (1, 2, 4, 8)}
    cases |= {"BOOL": (b"\1", 1), "BF16": (b"\0\xc0", -2), "F8_E8M0": (b"\x80", 2)}
    cases |= {"F8_E4M3": (b"\x48", 4), "F8_E4M3FNUZ": (b"\x48", 2)}
    cases |= {"F8_E5M2": (b"\x48", 8), "F8_E5M2FNUZ": (b"\x48", 4)}
    for dtype, (data, value) in cases.items():
        found = read_one(tmp_path, dtype, data)
        assert found.dtype == np.float32 and found == [np.float32(value)], dtype


def test_packed_complex_and_quantized_weights_are_refused(tmp_path):
    for dtype, data, count in (("F4", b"\0", 2), ("C64", bytes(8), 1)):
        with pytest.raises(InputError, match=f"w has the unsupported type {dtype}"):
            read_one(tmp_path, dtype, data, count)
    with pytest.raises(InputError, match="is quantized"):
        read_one(tmp_path, "I8", b"\1", config='{"quantization_config": {"bits": 8}}')
