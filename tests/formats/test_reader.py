import gguf
import pytest

import jssm
from jssm.formats.reader import read_header


def test_agrees_with_the_library_s_own_reader(tiny):
    header, reader = read_header(tiny("plamo2", "Q8_0")), gguf.GGUFReader(tiny("plamo2", "Q8_0"))
    assert header.metadata.values == {
        k: f.contents() for k, f in reader.fields.items() if not k.startswith("GGUF.")
    }
    assert [(t.offset, t.nbytes) for t in header.tensors.values()] == [
        (t.data_offset, t.n_bytes) for t in reader.tensors
    ]


@pytest.mark.parametrize("kept", [0, 3, 20, 300, 2000, -100])
def test_a_file_cut_short(tiny, tmp_path, kept):
    (tmp_path / "file").write_bytes(tiny("mamba").read_bytes()[:kept])
    with pytest.raises(jssm.ModelError, match=r"cut short|empty|not a GGUF file"):
        jssm.load(tmp_path / "file")


def test_what_is_not_a_gguf_file(tmp_path):
    (tmp_path / "page").write_text("<!DOCTYPE html>")
    for name, message in [("page", "not a GGUF file"), ("absent", "No such file"), (".", "Is a directory")]:
        with pytest.raises(jssm.ModelError, match=message):
            jssm.load(tmp_path / name)
