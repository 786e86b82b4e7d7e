"""The real hub client, against a server on this machine."""

import hashlib
import http.server
import socket
import threading

import pytest

import jssm
from jssm.formats.sources import DEMO
from tests.files import run_python, split

NAME = "hf://owner/repo/small/demo.gguf"


@pytest.fixture
def hub(tmp_path):
    files, downloads = {"small/demo.gguf": DEMO} | {part.name: part for part in split(DEMO, tmp_path, 30)}, []

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            found = files.get(self.path.removeprefix("/owner/repo/resolve/main/"))
            contents = found.read_bytes() if found else b""
            self.send_response(200 if found else 404)
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("Content-Length", str(len(contents)))
            self.send_header(
                *("ETag", hashlib.sha256(contents).hexdigest())
                if found
                else ("X-Error-Code", "EntryNotFound")
            )
            self.end_headers()
            return contents

        def do_GET(self):
            if contents := self.do_HEAD():
                downloads.append(self.path)
                self.wfile.write(contents)

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}, downloads
        server.shutdown()


def test_a_file_is_downloaded_once_with_progress_and_then_works_offline(hub):
    environment, downloads = hub
    first = run_python("-m", "jssm", "inspect", "--model", NAME, TQDM_POSITION="-1", **environment)
    assert "mamba2" in first.stdout
    assert "100%" in first.stderr
    assert (
        run_python("-m", "jssm", "inspect", "--model", NAME, HF_HUB_OFFLINE="1", **environment).stdout
        == first.stdout
    )
    assert len(downloads) == 1


def test_one_part_of_a_split_model_brings_the_others(hub):
    name = "hf://owner/repo/model-00002-of-00002.gguf"
    assert "mamba2" in run_python("-m", "jssm", "inspect", "--model", name, **hub[0]).stdout
    assert len(hub[1]) == 2


def test_a_file_that_the_hub_lacks(hub):
    program = (
        "import jssm\ntry: jssm.load('hf://owner/repo/other.gguf')\nexcept jssm.ModelError as e: print(e)"
    )
    assert (
        "cannot download hf://owner/repo/other.gguf: the repository has no such file"
        in run_python("-c", program, **hub[0]).stdout
    )


def test_with_the_hub_out_of_reach(hub):
    environment, _ = hub
    expected = run_python("-m", "jssm", "inspect", "--model", NAME, **environment).stdout
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        environment["HF_ENDPOINT"] = f"http://127.0.0.1:{closed.getsockname()[1]}"
        assert run_python("-m", "jssm", "inspect", "--model", NAME, **environment).stdout == expected
        failed = run_python("-m", "jssm", "inspect", "--model", NAME + "2", status=1, **environment)
    assert (failed.stderr.count("\n"), "out of reach" in failed.stderr) == (1, True)


def test_a_name_without_a_file():
    with pytest.raises(jssm.ModelError, match="does not name a file"):
        jssm.load("hf://owner/repo")
