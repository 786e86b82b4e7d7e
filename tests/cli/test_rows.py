"""Input files as people save them."""

import datetime
import io
import json

import pyarrow
import pyarrow.parquet
import pytest

from jssm.cli import inputs
from jssm.cli.batches import records
from jssm.cli.batches.columns import Columns
from jssm.engine.repeats import Repeats
from jssm.engine.requests import SETTINGS

COLUMNS = Columns(("prompt", "tokens", "messages"), SETTINGS)
ROWS = [{"id": "007", "prompt": 'a, "b"\nc', "temperature": 0.5}, {"id": "8", "prompt": " é"}]
CSV = 'id,prompt,temperature\n007,"a, ""b""\nc",0.5\n8, é,\n'


class Pipe(io.RawIOBase):
    def __init__(self, data):
        self.readinto, self.readable = io.BytesIO(data).readinto, lambda: True


def read(data, name="<stdin>", columns=COLUMNS, encoding="UTF-8"):
    (pipe := Pipe(data.encode() if isinstance(data, str) else data)).name = name
    with inputs.opened(io.BufferedReader(pipe), None, columns, encoding, rereads=False) as given:
        return [row.error or {k: v for k, v in row.fields.items() if v is not None} for row in given.rows()]


def parquet(rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.csv", CSV),
        ("<stdin>", CSV),
        ("A.CSV", "\ufeff" + CSV.replace("\n", "\r\n") + ",,\r\n\r\n"),
        ("a.csv", "My prompts,,\n\n" + CSV.replace("id,prompt,temperature", "ID,Prompt ,Temperature")),
        ("a.csv", 'sep=;\nid;prompt;temperature;\n007;"a, ""b""\nc";0,5;\n8; é\n'),
        ("a.csv", 'id, prompt, temperature\n007, "a, ""b""\nc", 0.5\n8, " é",\n'),
        ("a.tsv", 'id\tprompt\ttemperature\n007\t"a, ""b""\nc"\t0.5\n8\t é\t\n'),
        ("a.json", json.dumps(ROWS)),
        ("<stdin>", json.dumps(ROWS, indent=2)),
        ("a.jsonl", "\n".join(json.dumps(row, indent=2) for row in ROWS)),
        ("a.jsonl", "\n".join(map(json.dumps, ROWS))),
        ("a.parquet", parquet(ROWS)),
        ("<stdin>", parquet([ROWS[0], ROWS[1] | {"temperature": float("nan")}])),
    ],
    ids=lambda value: value if len(value) < 10 else "",
)
def test_every_format_gives_the_same_rows(name, data):
    assert read(data, name) == ROWS


def test_text_stays_text():
    lines = ["Yes, prompt, please", "[1] is a note"]
    assert read("\n".join(lines)) == [{"prompt": line} for line in lines]
    assert read(json.dumps(lines), "a.json") == [{"prompt": line} for line in lines]


def test_cells_are_read_as_their_settings_need():
    table = 'tokens,stop,logprobs,seed,k\n"[1, 2]",7,TRUE,4.0,5\n[3],"[""a"", ""b""]",,,\n'
    assert read(table, "a.csv") == [
        {"tokens": [1, 2], "stop": "7", "logprobs": True, "seed": 4, "k": "5"},
        {"tokens": [3], "stop": ["a", "b"], "k": ""},
    ]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_another_encoding_must_be_named(encoding):
    with pytest.raises(ValueError, match=r"not UTF-8 text \(line \d has a.*--encoding"):
        read(CSV.encode(encoding), "a.csv")
    assert read(CSV.encode(encoding), "a.csv", encoding=encoding) == ROWS


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.csv", "id,question\n1,a\n", "no column 'prompt'.*--column"),
        ("a.csv", "It was\nprompt\nShe\n", "no column 'prompt'"),
        ("a.parquet", parquet([{"question": "a"}]), "give --column one of question"),
        ("a.parquet", parquet(ROWS)[:-9], "damaged, or is not Parquet"),
        ("a.csv", "prompt,temprature\na,1\n", "write 'temperature'"),
        ("a.csv", "prompt,Prompt\na,b\n", "two columns called 'prompt'"),
        ("a.csv", 'prompt,id\na,1\n"b,2\nc,3\n', "row at line 3 has a stray quotation mark"),
        ("a.json", '[{"prompt": "a"},', "the input is not JSON"),
        ("a.xlsx", b"PK", "does not read .xlsx"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_is_named(name, data, message):
    with pytest.raises(ValueError, match=message):
        read(data, name)


def test_an_unquoted_delimiter_fails_its_own_row():
    bad, good = read("prompt\nYes, he said\nNo\n", "a.csv")
    assert ("2 cells" in bad, good) == (True, {"prompt": "No"})


def test_copied_columns_hold_json_and_hide_no_result():
    fields = {"text": 1, "input_text": 2, "day": datetime.date(2020, 1, 2), "scores": [float("nan")]}
    expected = {"input_input_text": 1, "input_text": 2, "day": "2020-01-02", "scores": [None]}
    assert json.loads(records.encode(records.copied(fields))) == expected


def test_a_tsv_of_dialogue_loses_no_row():
    data = 'id\tprompt\n1\t"It was\n2\tfine\n3\tshe said"\n'
    with pytest.raises(ValueError, match="--format unquoted-tsv"):
        read(data, "a.tsv")
    with inputs.opened(io.BytesIO(data.encode()), "unquoted-tsv", COLUMNS, "UTF-8", rereads=False) as given:
        assert [row.fields["prompt"] for row in given.rows()] == ['"It was', "fine", 'she said"']


def test_parquet_adds_no_fields_to_tools():
    rows = [{"prompt": "a", "tools": [{"city": "x"}]}, {"prompt": "b", "tools": [{"year": 1}]}]
    assert read(parquet(rows), "a.parquet") == rows


def test_a_list_as_pandas_writes_it():
    assert read("prompt,stop\na,\"['b', 'c']\"\n", "a.csv") == [{"prompt": "a", "stop": ["b", "c"]}]


def test_a_piped_table_without_a_prompt_is_not_taken_for_text():
    with pytest.raises(ValueError, match="--column"):
        read("id,question\n1,It was\n")


def test_removing_a_labelled_repeat_leaves_the_seeds_of_the_later_ones():
    def seeds(labels):
        repeats = Repeats()
        return [repeats.next_seed(b"It was", label=label) for label in labels]

    every = seeds([b"0", b"1", b"2", b"3", b"3"])
    assert len(set(every)) == 5
    assert seeds([b"0", b"2", b"3", b"3"])[1:] == every[2:]
