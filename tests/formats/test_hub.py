"""The real hub client, against a server on this machine."""

import hashlib
import http.server
import json
import re
import threading
import types

import pytest
from huggingface_hub import constants

import jssm
from jssm import DEMO
from jssm.formats.gguf.reader import read_header
from jssm.formats.gguf.splits import read_model_header
from jssm.formats.sources import Locator
from tests.files import run_python, split
from tests.folders import CONFIGS, shard, write_adapter, write_folder
from tests.oracle import assert_same

OLD, NEW = "a" * 40, "b" * 40
NAME = "hf://owner/repo/small/demo-Q8_0.gguf"


@pytest.fixture
def hub(tmp_path, monkeypatch, tiny):
    files = {"small/demo-Q8_0.gguf": DEMO, "demo-BF16.gguf": tiny("mamba"), "demo.F16.gguf": tiny("mamba2")}
    files |= {"mmproj-F16.gguf": DEMO, "README.md": DEMO}
    files |= {part.name.replace("model", "Q4_0/demo-Q4_0"): part for part in split(DEMO, tmp_path, 30)}
    state = types.SimpleNamespace(refs={"main": OLD, "v2": NEW}, downloads=[], refusals=0, on_download=dict)
    state.files = files

    class Hub(http.server.BaseHTTPRequestHandler):
        def answer(self, status, contents=b"", **headers):
            self.send_response(status)
            for name, value in (headers | {"Content_Length": len(contents)}).items():
                self.send_header(name.replace("_", "-"), str(value))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(contents)

        def do_GET(self):
            asked = re.fullmatch(r"(?:/api/models)?/owner/repo/(?:resolve|revision)/(\w+)/?(.*)", self.path)
            if state.refusals:
                state.refusals -= 1
                return self.answer(429)
            if not asked:
                return self.answer(404, X_Error_Code="RepoNotFound")
            if (commit := state.refs.get(asked[1], asked[1])) not in (OLD, NEW):
                return self.answer(404, X_Error_Code="RevisionNotFound")
            if not asked[2]:
                return self.answer(200, json.dumps({"siblings": [{"rfilename": x} for x in files]}).encode())
            if asked[2] not in files:
                return self.answer(404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
            if self.command == "GET":
                state.downloads.append((commit, asked[2]))
                state.on_download()
            contents = files[asked[2]].read_bytes()
            return self.answer(200, contents, X_Repo_Commit=commit, ETag=hashlib.sha256(contents).hexdigest())

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        state.environment = {"HF_ENDPOINT": endpoint, "HF_HUB_CACHE": str(tmp_path / "cache")}
        state.stop = lambda: (server.shutdown(), server.server_close())
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr("time.sleep", lambda _: None)  # between the client's retries
        monkeypatch.chdir(tmp_path)
        yield state
        server.shutdown()


def test_a_file_is_downloaded_once_with_progress_and_then_works_offline(hub):
    first = run_python("-m", "jssm", "inspect", "--model", NAME, TQDM_POSITION="-1", **hub.environment)
    assert ("mamba2" in first.stdout, "100%" in first.stderr) == (True, True)
    again = run_python(
        "-m", "jssm", "inspect", "-m", "owner/repo:Q8_0", HF_HUB_OFFLINE="1", **hub.environment
    )
    assert again.stdout.partition("memory")[0] == first.stdout.partition("memory")[0]
    assert len(hub.downloads) == 1


@pytest.mark.parametrize(
    ("name", "commit", "file"),
    [
        ("owner/repo:Q8_0", OLD, "small/demo-Q8_0.gguf"),
        ("hf://owner/repo:f16", OLD, "demo.F16.gguf"),
        ("hf.co/owner/repo:BF16", OLD, "demo-BF16.gguf"),
        ("owner/repo:Q8_0@v2", NEW, "small/demo-Q8_0.gguf"),
        ("owner/repo@v2:Q8_0", NEW, "small/demo-Q8_0.gguf"),
        ("hf://owner/repo@v2/demo-BF16.gguf", NEW, "demo-BF16.gguf"),
        (f"hf://owner/repo/demo-BF16.gguf@{NEW}", NEW, "demo-BF16.gguf"),
        ("https://huggingface.co/owner/repo/blob/v2/demo-BF16.gguf", NEW, "demo-BF16.gguf"),
        (
            "https://huggingface.co/owner/repo/resolve/main/demo-BF16.gguf?download=true",
            OLD,
            "demo-BF16.gguf",
        ),
    ],
)
def test_the_names_that_people_type(hub, name, commit, file):
    assert read_header(Locator().locate(name)).tensors
    assert hub.downloads == [(commit, file)]


@pytest.mark.parametrize("name", ["owner/repo:Q4_0", "hf://owner/repo/Q4_0/demo-Q4_0-00002-of-00002.gguf"])
def test_all_files_of_one_load_come_from_one_commit(hub, name):
    hub.on_download, locator = lambda: hub.refs.update(main=NEW), Locator()
    assert read_model_header(name, locator).tensors.keys() == read_header(DEMO).tensors.keys()
    locator.locate("hf://owner/repo/demo-BF16.gguf")  # as an adapter would be
    assert [commit for commit, _ in hub.downloads] == [OLD] * 3


@pytest.mark.parametrize("name", [NAME, "owner/repo:Q8_0"])
def test_a_busy_hub_is_asked_again_and_one_out_of_reach_leaves_the_cache(hub, name):
    hub.refusals = 2
    path = Locator().locate(name)
    hub.stop()
    assert Locator().locate(name) == path
    with pytest.raises(jssm.ModelError, match="out of reach"):
        Locator().locate(name.replace("repo", "other"))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("hf://owner/repo/other.gguf", "the repository has no such file"),
        ("owner/other:Q8_0", "the repository does not exist"),
        ("owner/repo:Q8_0@v3", "no such revision"),
        ("owner/repo:Q2_K", "fits no file.*\n  Q4_0/demo-Q4_0-00001-of-00002.gguf\n  demo-BF16.gguf\n"),
        ("owner/repo", "does not name a file.*\n  Q4_0/.*\n  demo-BF16.gguf\n  demo.F16.gguf\n  small/.*$"),
        ("https://huggingface.co/owner/repo/tree/main/small", "these:\n  small/demo-Q8_0.gguf$"),
        ("models/typo.gguf", "cannot read models/typo.gguf"),
        ("hf://owner/repo/model.safetensors", "name the repository or the folder"),
        ("cache/typo", "cannot read cache/typo"),
    ],
)
def test_a_name_that_leads_to_no_file(hub, tmp_path, name, message):
    (tmp_path / "cache").mkdir()
    with pytest.raises(jssm.ModelError, match=message):
        jssm.load(name)
    assert not hub.downloads


def test_a_checkpoint_comes_from_one_commit_and_then_works_offline(hub, tmp_path):
    folder = write_folder(tmp_path / "local", CONFIGS["mamba"])
    adapter = write_adapter(tmp_path / "adapter", folder, ["in_proj"])
    hub.files.update({path.name: path for path in shard(folder).iterdir()} | {"pytorch_model.bin": DEMO})
    hub.files.update({f"tuned/{path.name}": path for path in adapter.iterdir()})
    assert jssm.load_tokenizer("owner/repo/").encode("the") == jssm.load_tokenizer(folder).encode("the")
    assert not any("model" in file for _, file in hub.downloads)

    hub.on_download = lambda: hub.refs.update(main=NEW)
    assert_same(
        jssm.load("owner/repo", lora="hf://owner/repo/tuned"), expected := jssm.load(folder, lora=adapter)
    )
    assert {(commit, file.endswith((".json", ".safetensors"))) for commit, file in hub.downloads} == {
        (OLD, True)
    }
    hub.stop()
    assert_same(jssm.load("owner/repo", lora=adapter), expected)


@pytest.mark.parametrize(
    ("weights", "message"),
    [("pytorch_model.bin", "a pickle"), ("model.safetensors", "'llama' is not supported")],
)
def test_a_checkpoint_is_refused_before_its_weights_are_downloaded(hub, tmp_path, weights, message):
    (config := tmp_path / "config.json").write_text('{"model_type": "llama"}')
    hub.files.update({"other/config.json": config, f"other/{weights}": DEMO})
    with pytest.raises(jssm.ModelError, match=message):
        jssm.load("hf://owner/repo/other")
    assert hub.downloads == [(OLD, "other/config.json")]
