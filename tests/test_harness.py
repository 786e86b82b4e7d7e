"""Against the real lm-evaluation-harness, on local task files."""

import json
import math

import pytest

import jssm
from jssm.formats.sources import DEMO
from tests.files import run_python

pytest.importorskip("lm_eval")

DOCUMENT = {"start": "She was very glad to", "choices": ["see him", "of the are"], "label": 0}
TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric": "acc",
    },
    "roll": {"output_type": "loglikelihood_rolling", "doc_to_target": "start", "metric": "bits_per_byte"},
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "continuation",
        "generation_kwargs": {"until": [","], "max_gen_toks": 12, "do_sample": False},
        "metric": "exact_match",
    },
}


def test_three_kinds_of_task(tmp_path):
    engine = jssm.Engine(DEMO)
    (completion,) = engine.generate(DOCUMENT["start"], 12, temperature=0, stop=",")
    (tmp_path / "data.jsonl").write_text(json.dumps(DOCUMENT | {"continuation": completion.text}))
    for name, task in TASKS.items():
        keys = {"task": name, "dataset_path": "json", "test_split": "test", "doc_to_text": "start"} | task
        keys |= {"dataset_kwargs": {"data_files": {"test": str(tmp_path / "data.jsonl")}}}
        keys["metric_list"] = [{"metric": keys.pop("metric")}]
        (tmp_path / f"{name}.yaml").write_text(json.dumps(keys))
    arguments = "--model", "jssm", "--model_args", f"model={DEMO}", "--tasks", ",".join(TASKS)
    places = "--include_path", tmp_path, "--output_path", tmp_path / "out"
    run_python("-m", "jssm.harness", *arguments, *places, HF_HOME=str(tmp_path), HF_HUB_OFFLINE="1")
    results = json.loads(next((tmp_path / "out").rglob("results*.json")).read_text())["results"]
    bits = -engine.score(DOCUMENT["start"], "")[0].logprob / math.log(2) / len(DOCUMENT["start"])
    assert results["choose"]["acc,none"] == results["write"]["exact_match,none"] == 1
    assert results["roll"]["bits_per_byte,none"] == pytest.approx(bits)
