"""Compares the attention example with PyTorch: attention.py DEVICE COMMAND..."""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch


def main(device: str, command: list[str]) -> None:
    torch.manual_seed(0)
    # Large keys make the softmax sharp, so that the running maximum matters.
    q, k, v = (scale * torch.randn(3, 128, 64, dtype=torch.float16) for scale in (1, 4, 1))
    with tempfile.TemporaryDirectory() as folder:
        *inputs, output = (Path(folder, name) for name in ("q", "k", "v", "out"))
        for path, tensor in zip(inputs, (q, k, v), strict=True):
            path.write_bytes(tensor.numpy().tobytes())
        subprocess.run([*command, device, *inputs, output], check=True)
        got = torch.frombuffer(bytearray(output.read_bytes()), dtype=torch.float32).view(q.shape)
    want = torch.nn.functional.scaled_dot_product_attention(q.float(), k.float(), v.float(), is_causal=True)
    torch.testing.assert_close(got, want, rtol=0, atol=2e-3)
    print(f"on {device}, the largest difference from PyTorch is {(got - want).abs().max():.1e}")


main(sys.argv[1], sys.argv[2:])
