import pytest

from tilewright._cli import main


def test_info(capsys):
    assert main(["info"]) == 0
    printed = capsys.readouterr().out
    assert all(word in printed for word in ("cpu", "portable", "threads", "attention", "decode"))


def test_check(capsys):
    assert main(["check", "--quick", "--seed", "1"]) == 0
    assert capsys.readouterr().out.endswith("on cpu, 0 failures\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("check --device tpu", "expected cpu"),
        ("bench --device cuda:99", "cuda:99"),
        ("bench sorting", "expected a family"),
        ("bench --sweep 0", "a positive count"),
        ("bench models --sweep", "no random cases"),
        ("bench --shape rows=many", "expected NAME=COUNT"),
        ("bench --shape rows=0", "expected NAME=COUNT"),
        ("bench --shape=", "expected NAME=COUNT"),
        ("bench --shape heads=2,m=4", "expected NAME=COUNT"),
        (f"bench --shape rows={'9' * 30}", "expected NAME=COUNT"),
        ("bench --shape rows=2,rows=3", "each name once"),
        ("bench --shape layout=dshb", "layout is one of"),
        ("bench --shape rows=2,keys=3,causal=1", "rows = keys"),
        ("bench --shape heads=3,kv_heads=2", "heads"),
        ("bench --shape kv_heads=2", "heads"),
        ("bench --shape d=100000", "--shape: attention"),
        ("bench --shape keys=100000000000", "GiB of memory"),
        ("bench --shape n=10000000,k=10000000", "GiB of memory"),
        ("bench --shape k=32,experts=4", "both experts and chosen"),
        ("bench --shape k=32,experts=4,chosen=5", "both experts and chosen"),
        ("bench --shape k=33,experts=4,chosen=2", "a multiple of 32"),
        ("bench quantised-matmul --shape k=33", "a multiple of 32"),
        ("bench quantised-matmul --shape k=32,batch=2", "takes no batch"),
        ("bench matmul --shape k=32,experts=4,chosen=2", "takes no experts"),
        ("bench --shape k=32 --dtype q4_k", "no case matches"),
        ("bench --shape rows=2 --threads 0", "set_num_threads"),
        ("bench --json /no/such/folder/r.json", "folder that exists"),
    ],
)
def test_bad_arguments(arguments, message, capsys):
    assert main(arguments.split()) == 2
    assert message in capsys.readouterr().err
