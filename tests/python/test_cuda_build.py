"""What can be known of the CUDA back end without a GPU."""

import re
import shutil
import subprocess
import sysconfig
from functools import partial
from pathlib import Path

import pytest
import torch

import tilewright as tw
from tilewright import _native
from tilewright._cli import main

TOOLS = Path(sysconfig.get_path("purelib"), "nvidia/cu13/bin")
needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="there is no nvcc")


@pytest.fixture(scope="module")
def kernels():
    """The machine code of each kernel, for sm_90."""
    listing = subprocess.run(
        [TOOLS / "cuobjdump", "-sass", "-arch", "sm_90", _native.__file__],
        env={"PATH": str(TOOLS)},
        capture_output=True,
        text=True,
        check=True,
    ).stdout
    parts = re.split(r"Function : (\S+)", listing)
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def named(kernels, name):
    found = [code for mangled, code in kernels.items() if re.search(name, mangled)]
    assert found
    return found


@needs_nvcc
def test_prefill_uses_the_tensor_cores(kernels):
    for code in named(kernels, "prefill_kernel"):
        assert all(word in code for word in ("HMMA.16816.F32", "LDSM", "LDGSTS"))


@needs_nvcc
@pytest.mark.parametrize(
    "name", ["copy_bytes", "convert_kernel", "program_kernel", "gather_kernel"]
)
def test_memory_bound_kernels_move_16_bytes_at_once(kernels, name):
    for code in named(kernels, name):
        assert re.search(r"LDG\.E\.128", code)
        assert re.search(r"STG\.E\.128", code)


@needs_nvcc
def test_decode_reads_16_bytes_at_once(kernels):
    assert all("LDG.E.128" in code for code in named(kernels, "decode_kernelI(?!.*Any)"))


@needs_nvcc
def test_the_unordered_scatter_uses_native_atomics(kernels):
    for code in named(kernels, "totals_kernel"):
        assert re.search(r"(REDG?|ATOMG)\.E\.ADD\.F32", code)
        assert not re.search(r"ATOM\S*\.CAS", code)


@needs_nvcc
def test_no_kernel_spills(kernels):
    assert [name for name, code in kernels.items() if re.search(r"\b(STL|LDL)", code)] == []


@pytest.mark.skipif("cuda:0" in tw.devices(), reason="there is a CUDA device")
def test_info_and_errors_say_why_there_is_no_device(capsys):
    assert main(["info"]) == 0
    (reason,) = re.findall(r"no cuda device: (.*(?:driver|nvcc|device).*)", capsys.readouterr().out)
    with pytest.raises(NotImplementedError, match=re.escape(reason)):
        tw.empty(1, device="cuda")


def test_the_gpu_benchmark_cases_agree_with_pytorch_on_the_cpu():
    from tilewright.bench import cuda

    small = ("1024x1024", "1x1023", "[1, 256, 256]", "[64, 2048]", "[8192, 4096]", "n=1024 ")
    cases = [case for case in cuda.cases() if any(part in case.name for part in small)]
    assert len({case.family for case in cases}) == 6
    for case in cases:
        workload = case.prepare(partial(torch.randn, dtype=getattr(torch, case.dtype)))
        assert len(cuda.working_contenders(workload)) > 1
