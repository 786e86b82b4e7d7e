"""The real hub client, against a server on this machine."""

import hashlib
import http.server
import threading

import pytest

import jssm
from jssm.formats.sources import DEMO
from tests.files import run_python

NAME = "hf://owner/repo/small/demo.gguf"


@pytest.fixture
def hub(tmp_path):
    contents, downloads = DEMO.read_bytes(), []

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            found = self.path == "/owner/repo/resolve/main/small/demo.gguf"
            self.send_response(200 if found else 404)
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("Content-Length", str(len(contents) if found else 0))
            self.send_header(
                *("ETag", hashlib.sha256(contents).hexdigest())
                if found
                else ("X-Error-Code", "EntryNotFound")
            )
            self.end_headers()
            return found

        def do_GET(self):
            if self.do_HEAD():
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


def test_a_file_that_the_hub_lacks(hub):
    program = (
        "import jssm\ntry: jssm.load('hf://owner/repo/other.gguf')\nexcept jssm.ModelError as e: print(e)"
    )
    assert "cannot download hf://owner/repo/other.gguf: 404" in run_python("-c", program, **hub[0]).stdout


def test_a_name_without_a_file():
    with pytest.raises(jssm.ModelError, match="does not name a file"):
        jssm.load("hf://owner/repo")
