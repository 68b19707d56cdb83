"""The time and the peak memory that `from_pretrained` takes, each load in a process of its own. It needs Linux.

It makes random Llamas of 3 and of 30 layers, and loads each as a plain checkpoint to be quantised
and as a quantised one. Memory is the peak resident set, mapped files included, above that of the idle process.
"""

import argparse
import re
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers

from warploom.torch import from_pretrained

SIZES: dict[str, Any] = {
    "hidden_size": 768,
    "intermediate_size": 2048,
    "num_attention_heads": 4,
    "vocab_size": 1024,
}


def resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def save_random(folder: Path, **sizes: Any) -> None:
    config = transformers.LlamaConfig(**SIZES | sizes)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


def load(folder: Path, tiny: Path, options: dict[str, Any], save_to: Path | None) -> tuple[float, float, int]:
    """The seconds on the clock and of the processors, and the bytes, that loading `folder` takes."""
    transformers.logging.disable_progress_bar()
    # An idle process has imported all that a load needs.
    from_pretrained(tiny, quantize="int4")
    idle, clock, processors = resident("VmRSS"), time.perf_counter(), time.process_time()
    model = from_pretrained(folder, **options)
    measured = time.perf_counter() - clock, time.process_time() - processors, resident("VmHWM") - idle
    if save_to:
        model.save_pretrained(save_to)
    return measured


def report(folder: Path, tiny: Path, options: dict[str, Any], save_to: Path | None = None) -> None:
    files = [folder / options["gguf_file"]] if "gguf_file" in options else folder.glob("*.safetensors")
    size = sum(file.stat().st_size for file in files)
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        clock, processors, peak = process.submit(load, folder, tiny, options, save_to).result()
    print(
        f"{folder.name} {options or ''}: {size / 2**20:.0f} MiB, {clock:.2f} s, {processors:.2f} s of processor, "
        f"peak {peak / size:.2f} times the checkpoint",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoints", nargs="*", type=Path, help="further quantised folders or GGUF files")
    checkpoints = parser.parse_args().checkpoints
    transformers.logging.disable_progress_bar()
    with TemporaryDirectory() as work:
        save_random(tiny := Path(work, "tiny"), num_hidden_layers=1, hidden_size=32, intermediate_size=32)
        for path in checkpoints:
            report(*((path, tiny, {}) if path.is_dir() else (path.parent, tiny, {"gguf_file": path.name})))
        for layers in (3, 30):
            plain, packed = Path(work, f"plain-{layers}"), Path(work, f"int4-{layers}")
            save_random(plain, num_hidden_layers=layers)
            report(plain, tiny, {"quantize": "int4"}, packed)
            report(packed, tiny, {})


if __name__ == "__main__":
    main()
