"""Launches an emitted product with only the CUDA driver and its manifest, and checks the result.

    warploom emit 1000x1003x1025 --target sm_90a --dtype f16 --plan atom=wgmma -o k.ptx --manifest k.json
    python launch_manifest.py k.json

`launch` serves any manifest of PTX. `main` takes a plain product of a type that NumPy has.
"""

import ctypes
import json
import sys
from ctypes import byref, c_int, c_size_t, c_uint, c_uint64, c_void_p
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Json = dict[str, Any]

DTYPES = {"f16": "<f2", "f32": "<f4", "f64": "<f8", "i32": "<i4", "u32": "<u4", "i64": "<i8", "u64": "<u8"}

# From cuda.h.
MAX_DYNAMIC_SHARED_BYTES = 8
CLUSTER_DIMENSION, PROGRAMMATIC_STREAM_SERIALIZATION = 4, 6
UNSIGNED_TYPES = {1: 0, 2: 1, 4: 2, 8: 4}
SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}
NO_INTERLEAVE, PROMOTE_TO_128_BYTES, FILL_WITH_ZEROS = 0, 2, 0


class LaunchAttribute(ctypes.Structure):
    _fields_ = (("id", c_uint), ("padding", c_uint), ("value", c_uint * 16))


class LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", ctypes.POINTER(LaunchAttribute)),
        ("attribute_count", c_uint),
    )


driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def call(function: str, *arguments: object) -> None:
    if status := getattr(driver, function)(*arguments):
        sys.exit(f"{function} failed with CUDA error {status}")


def pointer(array: NDArray[Any]) -> c_void_p:
    return array.ctypes.data_as(c_void_p)


def allocate(size: int) -> int:
    """The driver aligns to 256 bytes, which is the most that a manifest asks for."""
    address = c_uint64()
    call("cuMemAlloc_v2", byref(address), c_size_t(max(size, 1)))
    return address.value


def fill(argument: Json, addresses: dict[str, int]) -> NDArray[Any]:
    """The bytes of one parameter."""
    if "value" in argument:
        return np.array(argument["value"], DTYPES[argument["type"]])
    address = addresses[argument["buffer"]] + argument["offset"]
    if argument["type"] == "pointer":
        return np.array(address, np.uint64)
    # A CUtensorMap has 128 bytes, and is aligned to as many.
    room, axes = np.zeros(256, np.uint8), len(argument["sizes"])
    tensor_map = room[-room.ctypes.data % 128 :][:128]
    call(
        "cuTensorMapEncodeTiled",
        pointer(tensor_map),
        UNSIGNED_TYPES[argument["element_bytes"]],
        axes,
        c_void_p(address),
        (c_uint64 * axes)(*argument["sizes"]),
        (c_uint64 * axes)(*argument["strides"]),
        (c_uint * axes)(*argument["box_sizes"]),
        (c_uint * axes)(*[1] * axes),
        NO_INTERLEAVE,
        SWIZZLES[argument["swizzle_bytes"]],
        PROMOTE_TO_128_BYTES,
        FILL_WITH_ZEROS,
    )
    return tensor_map


def launch(step: Json, folder: Path, addresses: dict[str, int]) -> None:
    """Compiles the kernel of one of a manifest's launches, and queues it on the default stream."""
    module, function = c_void_p(), c_void_p()
    call("cuModuleLoadData", byref(module), (folder / step["file"]).read_bytes())
    call("cuModuleGetFunction", byref(function), module, step["entry"].encode())
    call("cuFuncSetAttribute", function, MAX_DYNAMIC_SHARED_BYTES, step["shared_bytes"])

    attributes = []
    if step["cluster"] > 1:
        attributes.append(LaunchAttribute(id=CLUSTER_DIMENSION, value=(step["cluster"], 1, 1)))
    if step["dependent"]:
        attributes.append(LaunchAttribute(id=PROGRAMMATIC_STREAM_SERIALIZATION, value=(1,)))
    config = LaunchConfig(
        grid=(step["blocks"], 1, 1),
        block=(step["threads"], 1, 1),
        shared_bytes=step["shared_bytes"],
        attributes=(LaunchAttribute * len(attributes))(*attributes),
        attribute_count=len(attributes),
    )
    values = [fill(argument, addresses) for argument in step["arguments"]]
    call("cuLaunchKernelEx", byref(config), function, (c_void_p * len(values))(*map(pointer, values)), None)


def main(path: Path) -> None:
    manifest = json.loads(path.read_text("utf-8"))
    if (manifest["version"], manifest["language"]) != (1, "ptx"):
        sys.exit(f"{path} is no manifest of PTX in version 1")
    device, context = c_int(), c_void_p()
    call("cuInit", 0)
    call("cuDeviceGet", byref(device), 0)
    call("cuDevicePrimaryCtxRetain", byref(context), device)
    call("cuCtxSetCurrent", context)

    # Small integers make every sum exact, so the result can be compared for equality.
    random, arrays, addresses = np.random.default_rng(0), {}, {"scratch": allocate(manifest["scratch_bytes"])}
    for buffer in manifest["buffers"]:
        name, size, dtype = buffer["name"], buffer["bytes"], np.dtype(DTYPES[buffer["dtype"]])
        memory = random.integers(-4, 4, size // dtype.itemsize).astype(dtype)
        strides = [stride * dtype.itemsize for stride in buffer["strides"]]
        arrays[name] = np.lib.stride_tricks.as_strided(memory, buffer["shape"], strides)
        addresses[name] = allocate(size)
        call("cuMemcpyHtoD_v2", c_uint64(addresses[name]), pointer(memory), c_size_t(size))

    for step in manifest["launches"]:
        launch(step, path.parent, addresses)

    out = arrays["out"]
    call("cuMemcpyDtoH_v2", pointer(out), c_uint64(addresses["out"]), c_size_t(out.nbytes))
    wanted = (arrays["a"].astype(np.float64) @ arrays["b"].astype(np.float64)).astype(out.dtype)
    if wrong := np.count_nonzero(out != wanted):
        sys.exit(f"{wrong} of {out.size} elements are wrong")
    print(f"{', '.join(step['entry'] for step in manifest['launches'])}: all {out.size} elements are right")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
