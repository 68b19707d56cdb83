"""GGUF files that the format's own package writes, against what that package makes of them."""

import numpy as np
import pytest

import warploom
from warploom import _native

gguf = pytest.importorskip("gguf")

#: Each type, with the bytes of a block at which its f16 scales start.
HALVES = {
    "Q4_0": [0], "Q4_1": [0, 2], "Q5_0": [0], "Q5_1": [0, 2], "Q8_0": [0],
    "Q2_K": [80, 82], "Q3_K": [108], "Q4_K": [0, 2], "Q5_K": [0, 2], "Q6_K": [208],
    "IQ4_NL": [0], "IQ4_XS": [0], "MXFP4": [],
}  # fmt: skip


def random_blocks(kind, shape, seed=0):
    """Every bit is random, except that the scales are finite. Some of those are subnormal."""
    random = np.random.default_rng(seed)
    length, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    blocks = random.integers(0, 256, (np.prod(shape) // length, size), np.uint8)
    for start in HALVES[kind]:
        scales = random.normal(size=(len(blocks), 1)) * 10.0 ** random.uniform(-7, -2, (len(blocks), 1))
        blocks[:, start : start + 2] = scales.astype(np.float16).view(np.uint8)
    if kind == "MXFP4":
        blocks[:, 0] = random.integers(110, 130, len(blocks))
    return blocks.reshape(*shape[:-1], -1)


def write(path, tensors, **keywords):
    """`tensors` has each one's type and bytes by name."""
    writer = gguf.GGUFWriter(path, "gpt-oss", **keywords)
    # A key starts with the architecture's name, which may have a hyphen.
    writer.add_block_count(1)
    writer.add_token_list(["é", "", "a b"])
    for name, (kind, data) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def values(kind, blocks):
    return gguf.dequantize(blocks, gguf.GGMLQuantizationType[kind])


@pytest.mark.parametrize("kind", HALVES)
def test_each_type_has_the_file_s_values_and_about_its_size(tmp_path, kind):
    k = 768 if "_K" in kind or kind == "IQ4_XS" else 2880
    dense, experts = random_blocks(kind, (64, k)), random_blocks(kind, (3, 5, 512), 1)
    path = write(tmp_path / "model.gguf", {"up.weight": (kind, dense), "up_exps.weight": (kind, experts)})
    weight, stacked = (warploom.load_quantized(path, name) for name in ("up.weight", "up_exps.weight"))
    np.testing.assert_array_equal(weight.dequantize(), values(kind, dense))
    np.testing.assert_array_equal(stacked.dequantize(), values(kind, experts))
    assert weight.nbytes <= 1.15 * dense.nbytes

    x = np.random.default_rng(2).normal(size=(4, k)).astype(np.float32)
    want = x.astype(np.float64) @ values(kind, dense).T
    np.testing.assert_allclose(warploom.linear(x, weight), want, atol=1e-5 * np.abs(want).max())
    x = np.ascontiguousarray(x[:, :512])
    want = np.stack([values(kind, experts)[group] @ row for row, group in zip(x, [0, 2, 2, 2], strict=True)])
    got = warploom.grouped_mm(x, stacked, np.array([1, 1, 4], np.int32))
    np.testing.assert_allclose(got, want, atol=1e-5 * np.abs(want).max())


@pytest.mark.parametrize("kind", ["Q4_K", "Q6_K", "Q5_0"])
def test_a_file_s_weight_is_multiplied_and_looked_up_on_the_device(tmp_path, device, kind):
    torch = pytest.importorskip("torch")
    blocks = random_blocks(kind, (192, 1024))
    weight = warploom.load_quantized(write(tmp_path / "model.gguf", {"up": (kind, blocks)}), "up").to(device)
    plain = torch.from_numpy(values(kind, blocks)).to(device)
    rows = torch.tensor([[5, 191], [0, 5]], device=device)
    assert torch.equal(weight.dequantize(torch.bfloat16, rows=rows), plain[rows].bfloat16())
    x = torch.randn(9, 1024, generator=torch.Generator().manual_seed(0)).bfloat16().to(device)
    want = x.double() @ plain.double().T
    assert (warploom.linear(x, weight) - want).norm() < 0.006 * want.norm()


def test_a_split_model_is_read_through_any_of_its_files(tmp_path):
    floats = np.linspace(-1, 1, 64, dtype=np.float32).reshape(2, 32)
    plain = {
        kind: (kind, gguf.quantize(floats, gguf.GGMLQuantizationType[kind]))
        for kind in ("F32", "F16", "BF16")
    }
    blocks = random_blocks("Q4_K", (2, 256))
    write(
        tmp_path / "model.gguf", plain | {"up": ("Q4_K", blocks)}, split_max_tensors=2, small_first_shard=True
    )
    for path in (tmp_path / f"model-0000{number}-of-00003.gguf" for number in (1, 3)):
        listed = [(name, [2, 32], data.nbytes, False) for name, (_, data) in plain.items()]
        assert _native.gguf_tensors(path) == [*listed, ("up", [2, 256], 288, True)]
        np.testing.assert_array_equal(
            warploom.load_quantized(path, "up").dequantize(), values("Q4_K", blocks)
        )
        for name, dtype in (("F32", "float32"), ("F16", "float16"), ("BF16", "bfloat16")):
            assert _native.gguf_tensor(path, name) == (dtype, [2, 32], plain[name][1].tobytes())


def test_a_cut_file_and_a_type_that_is_not_read_raise_with_their_causes(tmp_path):
    path = write(tmp_path / "model.gguf", {"up": ("TQ2_0", np.zeros((2, 66), np.uint8))})
    with pytest.raises(NotImplementedError, match="TQ2_0"):
        warploom.load_quantized(path, "up")
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(OSError, match="cut short"):
        warploom.load_quantized(path, "up")
