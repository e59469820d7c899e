"""The shaders declare the structs of gpu/jobs.hpp, and some enums, a second time.

What glslc makes of them is turned into static assertions on the C++ originals.
"""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SHADERS = ROOT / "src/vulkan"
# By a shader's name, or else its folder's.
JOBS = {
    "attention": "AttentionJob",
    "blocks": "BlocksJob",
    "contiguous": "ContiguousJob",
    "gather": "GatherJob",
    "loss": "LossJob",
    "program": "ElementwiseJob",
    "scatter": "ScatterJob",
    "totals": "TotalsJob",
    "transpose": "TransposeJob",
}
# Names that GLSL spells otherwise.
MEMBERS = {"result": "out"}
ENUMERATORS = {"bool": "boolean", "product": "prod", "least": "amin", "greatest": "amax"}
# For each line of constants in the shaders, by one of its names, the enum that it repeats.
ENUMS = {
    **dict.fromkeys(("F64", "Q8_0"), "DType"),
    **dict.fromkeys(("NEG", "SILU", "MAXIMUM"), "Op"),
    "BAD_INDEX": "Fault::Kind",
    "CLEAR": "ScatterJob::Pass",
    "GRADIENT": "LossJob::Pass",
    "LOAD": "Step::Kind",
    "OPEN": "TotalsJob::Pass",
    "PRODUCT": "Reduce",
    "SCATTERED": "Access",
    "MEAN": "LossReduction",
}
NUMBERS = {
    "SIDE": "TransposeJob::kSide",
    "STEP_BYTES": "sizeof(Step)",
    "STEPS_OFFSET": "offsetof(ElementwiseJob, steps)",
}
PREAMBLE = """
#include <type_traits>
#include "gpu/jobs.hpp"
#include "tilewright/indexing.hpp"
#include "vulkan/spirv.hpp"
using namespace tilewright;
using namespace tilewright::gpu;
using vulkan::Push;
"""


def struct_claims(shader):
    command = ["glslc", "--target-env=vulkan1.2", "-S", "-I", SHADERS, shader, "-o", "-"]
    listing = subprocess.check_output(command, text=True)
    names = dict(re.findall(r'OpName (%\w+) "(\w+)"', listing))
    types = {id: words.split() for id, words in re.findall(r"(%\w+) = OpType(.*)", listing)}
    constants = dict(re.findall(r"(%\w+) = OpConstant %\w+ (\d+)", listing))
    members = {(id, i): n for id, i, n in re.findall(r'OpMemberName (%\w+) (\d+) "(\w+)"', listing)}

    def size_of(id):
        kind, *operands = types[id]
        if kind == "Array":
            stride = re.search(rf"OpDecorate {id} ArrayStride (\d+)", listing)[1]
            return f"{stride} * {constants[operands[1]]}"
        return f"sizeof(gpu::{names[id]})" if kind == "Struct" else f"{operands[0]} / 8"

    for id, index, offset in re.findall(r"OpMemberDecorate (%\w+) (\d+) Offset (\d+)", listing):
        if len(types[id]) == 2:
            continue  # A pointer to a single value.
        job = JOBS.get(shader.stem) or JOBS[shader.parent.name]
        struct = {"Job": f"gpu::{job}", "Push": "Push"}.get(names[id], f"gpu::{names[id]}")
        member = MEMBERS.get(members[id, index], members[id, index])
        kind = types[id][1 + int(index)]
        yield f"offsetof({struct}, {member}) == {offset}"
        yield f"sizeof({struct}::{member}) == {size_of(kind)}"
        is_float = int(types[kind][0] == "Float")
        yield f"std::is_floating_point_v<decltype({struct}::{member})> == {is_float}"


def constant_claims():
    sources = [path.read_text() for path in SHADERS.rglob("*") if path.suffix in (".glsl", ".comp")]
    seen = set()
    for line in re.findall(r"^const int (.*);", "\n".join(sources), re.MULTILINE):
        values = dict(re.findall(r"(\w+) = (\d+)", line))
        seen |= values.keys()
        enum = next((ENUMS[name] for name in ENUMS if name in values), None)
        for name, value in values.items():
            if name in NUMBERS:
                yield f"{NUMBERS[name]} == {value}"
            elif enum:
                own = name.lower().removeprefix("bad_")
                yield f"int({enum}::{ENUMERATORS.get(own, own)}) == {value}"
    assert seen >= ENUMS.keys() | NUMBERS.keys()


@pytest.mark.skipif(not shutil.which("glslc"), reason="there is no glslc")
def test_the_shaders_agree_with_the_host():
    claims = {claim for shader in SHADERS.rglob("*.comp") for claim in struct_claims(shader)}
    structs = set(re.findall(r"^struct (\w+)", (ROOT / "src/gpu/jobs.hpp").read_text(), re.M))
    assert set(re.findall(r"offsetof\(gpu::(\w+)", " ".join(claims))) == structs
    claims |= set(constant_claims())
    source = PREAMBLE + "".join(f'static_assert({claim}, "{claim}");\n' for claim in sorted(claims))
    flags = ["-std=c++20", "-fsyntax-only", f"-I{ROOT}/include", f"-I{ROOT}/src", "-xc++", "-"]
    compiler = os.environ.get("CXX", "c++").split()
    done = subprocess.run([*compiler, *flags], input=source, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
