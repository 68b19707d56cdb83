"""Compiles the LLVM IR of an AMD kernel, in the file given, to FILE.so for the host.

The kernel's body stays as it is. Each AMD intrinsic becomes a function that calls waves.c, and each matrix
instruction takes its lane map from AMD's own table. Nothing here knows Warploom's atoms.
"""

import csv
import os
import re
import subprocess
import sys
from pathlib import Path

LLVM = Path(os.environ["WARPLOOM_TEST_LLVM"])
TABLES = Path(os.environ["WARPLOOM_TEST_AMD_LAYOUTS"])

# The last word of a raw buffer resource, by the processor's major version.
BUFFER_FLAGS = {9: 0x00020000, 11: 0x31004000, 12: 0x31004000}

HELPERS = """
declare void @standin_multiply(ptr, ptr, ptr, ptr)
declare void @standin_buffer_store(ptr, i32, ptr, i32, i32)
"""


def split_vector(ty: str) -> tuple[int, str]:
    match = re.fullmatch(r"<(\d+) x (\w+)>", ty)
    return (int(match[1]), match[2]) if match else (1, ty)


def bytes_of(ty: str) -> int:
    count, element = split_vector(ty)
    return count * {"i8": 1, "i16": 2, "half": 2, "bfloat": 2, "i32": 4, "float": 4, "i64": 8}[element]


def table(major: int, side: int, k: int, element: str, slots: int) -> list[int]:
    """The fields of a `Table` in waves.c.

    An instruction that has no table takes that of its f16 sibling, with each lane's run of K made longer.
    """
    family = {9: "cdna3_v_mfma", 11: "rdna3_v_wmma", 12: "rdna4_v_wmma"}[major]
    own = {"float": f"f32_{side}x{side}x{k}_f32", "i8": f"i32_{side}x{side}x{k}_i8"}.get(element)
    path = TABLES / f"{family}_{own}.csv"
    if not path.exists():
        (path,) = TABLES.glob(f"{family}_f32_{side}x{side}x*_f16.csv")
    maps: dict[str, dict[tuple[int, int], tuple[int, int]]] = {"A": {}, "B": {}, "D": {}}
    for line in csv.DictReader(path.read_text().splitlines()):
        lane, slot, block, row, column = (int(line[key]) for key in ("lane", "slot", "block", "row", "col"))
        outer, inner = (column, row) if line["matrix"] == "B" else (row, column)
        maps[line["matrix"]][lane, slot] = (block * side + outer, inner)

    lanes, listed = (size + 1 for size in max(maps["A"]))
    stretch = slots // listed
    assert stretch * (max(inner for _, inner in maps["A"].values()) + 1) == k, "the operands do not fill K"
    blocks = (max(maps["A"].values())[0] + 1) // side
    fields = [blocks, side, k, slots, len(maps["D"]) // lanes]
    for factor in "AB":
        for _, (outer, inner) in sorted(maps[factor].items()):
            fields += [outer * k + inner * stretch + step for step in range(stretch)]
    return fields + [outer * side + inner for _, (outer, inner) in sorted(maps["D"].items())]


def widen(name: str, source: str, ty: str, element: str, signed: str) -> str:
    """Defines %NAME as a pointer to an operand's elements as doubles."""
    count = bytes_of(ty) // bytes_of(element)
    narrow, wide = f"<{count} x {element}>", f"<{count} x double>"
    if element.startswith("i"):
        convert = f"""%{name}.signed = sitofp {narrow} %{name}.narrow to {wide}
  %{name}.unsigned = uitofp {narrow} %{name}.narrow to {wide}
  %{name}.wide = select i1 {signed}, {wide} %{name}.signed, {wide} %{name}.unsigned"""
    else:
        convert = f"%{name}.wide = fpext {narrow} %{name}.narrow to {wide}"
    return f"""%{name}.narrow = bitcast {ty} {source} to {narrow}
  {convert}
  %{name} = alloca {wide}
  store {wide} %{name}.wide, ptr %{name}"""


def multiply(name: str, types: list[str], major: int) -> tuple[str, str]:
    """The body of a matrix instruction, and its table."""
    shape = re.search(r"(\d+)x\d+x(\d+)\.?(f16|bf16|f32|iu?8)", name)
    assert shape, name
    element = {"f16": "half", "bf16": "bfloat", "f32": "float"}.get(shape[3], "i8")
    # Only WMMA says, before each factor, whether it is signed.
    a, b, c, signs = (1, 3, 4, ("%0", "%2")) if shape[3] == "iu8" else (0, 1, 2, ("true", "true"))
    fields = table(major, int(shape[1]), int(shape[2]), element, bytes_of(types[a]) // bytes_of(element))
    count, total = split_vector(types[c])
    wide, whole = f"<{count} x double>", f"<{count} x i64>"
    if total == "float":
        narrow = f"%result = fptrunc {wide} %d to {types[c]}"
    else:
        narrow = f"%whole = fptosi {wide} %d to {whole}\n  %result = trunc {whole} %whole to {types[c]}"
    body = f"""{widen("a", f"%{a}", types[a], element, signs[0])}
  {widen("b", f"%{b}", types[b], element, signs[1])}
  {widen("c", f"%{c}", types[c], total, "true")}
  call void @standin_multiply(ptr @table.{name}, ptr %a, ptr %b, ptr %c)
  %d = load {wide}, ptr %c
  {narrow}
  ret {types[c]} %result"""
    numbers = ", ".join(f"i32 {field}" for field in fields)
    return body, f"@table.{name} = private constant [{len(fields)} x i32] [{numbers}]\n"


def buffer_store(ty: str, major: int) -> str:
    return f"""%data = alloca {ty}
  store {ty} %0, ptr %data
  %resource = alloca <4 x i32>
  store <4 x i32> %1, ptr %resource
  %offset = add i32 %2, %3
  call void @standin_buffer_store(ptr %data, i32 {bytes_of(ty)}, ptr %resource, i32 %offset,
                                  i32 {BUFFER_FLAGS[major]})
  ret void"""


def dot4(name: str) -> str:
    signed = "true" if name == "sdot4" else "false"
    a, b, c, signs = (1, 3, 4, ("%0", "%2")) if name == "sudot4" else (0, 1, 2, (signed, signed))
    return f"""{widen("a", f"%{a}", "i32", "i8", signs[0])}
  {widen("b", f"%{b}", "i32", "i8", signs[1])}
  %products = fmul <4 x double> %a.wide, %b.wide
  %whole = fptosi <4 x double> %products to <4 x i32>
  %sum = call i32 @llvm.vector.reduce.add.v4i32(<4 x i32> %whole)
  %result = add i32 %sum, %{c}
  ret i32 %result"""


def define(result: str, name: str, types: list[str], major: int) -> str:
    """What replaces the declaration of `llvm.amdgcn.NAME`."""
    data = ""
    if name.startswith(("mfma", "wmma")):
        body, data = multiply(name, types, major)
    elif name.startswith("raw.buffer.store"):
        body = buffer_store(types[0], major)
    elif name.endswith("dot4"):
        body = dot4(name)
    elif name == "rcp.f32":
        body = "%result = fdiv float 1.0, %0\n  ret float %result"
    elif name in ("exp2.f32", "log.f32"):
        body = f"%result = call float @llvm.{name.replace('log', 'log2')}(float %0)\n  ret float %result"
    else:
        callee = f"{result} @standin_{name.replace('.', '_')}"
        call = f"call {callee}({', '.join(f'{ty} %{index}' for index, ty in enumerate(types))})"
        body = f"{call}\n  ret void" if result == "void" else f"%result = {call}\n  ret {result} %result"
        data = f"declare {callee}({', '.join(types)})\n"
    return f"{data}define private {result} @amdgcn.{name}({', '.join(types)}) {{\nstart:\n  {body}\n}}"


def entry(name: str, types: list[str], threads: str, major: int) -> str:
    """The `Function` of hip.c, and the `Entry` of waves.h."""
    loads = "".join(
        f"""  %slot{index} = getelementptr ptr, ptr %arguments, i32 {index}
  %pointer{index} = load ptr, ptr %slot{index}
  %value{index} = load {ty}, ptr %pointer{index}, align 1
"""
        for index, ty in enumerate(types)
    )
    return f"""
@{name} = constant {{ptr, i32, i32}} {{ptr @standin.entry, i32 {threads}, i32 {64 if major == 9 else 32}}}
define private void @standin.entry(ptr %arguments) {{
{loads}  call void @standin.kernel({", ".join(f"{ty} %value{index}" for index, ty in enumerate(types))})
  ret void
}}
"""


def retarget(text: str) -> str:
    kernel = re.search(r"define amdgpu_kernel void @(\w+)\((.*)\) #0", text)
    processor = re.search(r'"target-cpu"="gfx(\d+)\w\w"', text)
    threads = re.search(r'"amdgpu-flat-work-group-size"="(\d+)', text)
    assert kernel and processor and threads, "not an AMD kernel"
    major = int(processor[1])

    text = text.replace(kernel[0], f"define private void @standin.kernel({kernel[2]})")
    text = re.sub(r'target triple.*|attributes #0.*| addrspace\(\d\)| syncscope\("\w+"\)', "", text)
    text = re.sub(r"@shared\.memory = .*", "@standin_shared = external global i8", text)
    text = text.replace("@shared.memory", "@standin_shared").replace("@llvm.amdgcn.", "@amdgcn.")
    text = re.sub(
        r"declare (.*) @amdgcn\.(.*)\((.*)\)",
        lambda match: define(match[1], match[2], re.findall(r"[^ ,][^,]*", match[3]), major),
        text,
    )
    return text + HELPERS + entry(kernel[1], re.findall(r"(\w+) %", kernel[2]), threads[1], major)


def main(path: str) -> None:
    llc = [str(LLVM / "llc"), "-O0", "-mtriple=x86_64-linux-gnu", "-mcpu=x86-64-v3", "-relocation-model=pic"]
    text = retarget(Path(path).read_text())
    subprocess.run([*llc, "-filetype=obj", "-o", f"{path}.o"], input=text, text=True, check=True)
    standin = ["-L", str(Path(path).parents[1]), "-l:libamdhip64.so.7"]
    subprocess.run(["cc", "-shared", "-o", f"{path}.so", f"{path}.o", *standin, "-lm"], check=True)


if __name__ == "__main__":
    main(sys.argv[1])
