import csv
import json
from dataclasses import replace

import pytest

from tilewright._cli import main
from tilewright.bench import attention
from tilewright.bench.case import Contender
from tilewright.bench.measure import measure


def test_info(capsys):
    assert main(["info"]) == 0
    printed = capsys.readouterr().out
    assert all(word in printed for word in ("cpu", "portable", "threads", "attention", "decode"))


def test_check(capsys):
    assert main(["check", "--quick", "--seed", "1"]) == 0
    assert capsys.readouterr().out.endswith("on cpu, 0 failures\n")


def test_bench_writes_every_format(tmp_path):
    files = {"json": "r.json", "csv": "r.csv", "markdown": "r.md", "chart": "r.png"}
    flags = [f"--{flag}={tmp_path / name}" for flag, name in files.items()]
    shape = "--shape=heads=4,kv_heads=2,rows=9,keys=70,d=32"
    assert main(["bench", "--quick", "--dtype=float32", shape, *flags]) == 0
    (result,) = json.loads((tmp_path / "r.json").read_text())["results"]
    assert set(result["seconds"]) == {"tilewright", "PyTorch", "ggml", "ONNX Runtime", "NumPy"}
    (row,) = csv.DictReader((tmp_path / "r.csv").read_text().splitlines())
    assert float(row["speedup"]) == result["speedup"]
    assert "| 4/2 heads 9x70 d=32 | fp32 |" in (tmp_path / "r.md").read_text()
    assert (tmp_path / "r.png").read_bytes().startswith(b"\x89PNG")


def test_a_sweep_is_seeded_and_lists_the_worst_first(tmp_path):
    def sweep(*arguments):
        assert main(["bench", *arguments, f"--json={tmp_path / 'r.json'}"]) == 0
        return json.loads((tmp_path / "r.json").read_text())["results"]

    assert len({result["family"] for result in sweep("--sweep=1")}) == 11
    first, second, other = (sweep("index", "--sweep=3", f"--seed={seed}") for seed in (1, 1, 2))
    names = [{result["case"] for result in results} for results in (first, second, other)]
    assert names[0] == names[1] != names[2]
    assert first == sorted(first, key=lambda result: result["speedup"])


def test_bench_times_vulkan_by_its_timestamps(tmp_path):
    path = tmp_path / "r.json"
    assert main(["bench", "--quick", "--device=vulkan", "--match=512], b", f"--json={path}"]) == 0
    (result,) = json.loads(path.read_text())["results"]
    assert set(result["seconds"]) == {"tilewright", "ours, general"}


def test_bench_does_not_time_wrong_results():
    case = attention.own_case("rows=8", "float32")
    workload = case.prepare()
    wrong = Contender(lambda: workload.ours.call() * 1.01)
    with_bad_peer = replace(workload, peers={"NumPy": lambda: wrong})
    result = measure(replace(case, prepare=lambda: with_bad_peer), rounds=1)
    assert (result.wrong_peers, result.speedup) == (["NumPy"], None)
    with pytest.raises(RuntimeError, match="result is wrong"):
        measure(replace(case, prepare=lambda: replace(workload, ours=wrong)), rounds=1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("check --device tpu", "expected cpu"),
        ("bench --device cuda:99", "cuda:99"),
        ("bench sorting", "expected a family"),
        ("bench --sweep 0", "a positive count"),
        ("bench models --sweep", "no random cases"),
        ("bench --shape rows=many", "expected NAME=COUNT"),
        ("bench --json /no/such/folder/r.json", "folder that exists"),
    ],
)
def test_bad_arguments(arguments, message, capsys):
    assert main(arguments.split()) == 2
    assert message in capsys.readouterr().err
