"""Compares the text that a command makes from a GGUF file with transformers' own. The arguments are the command."""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from gguf_files import write_gguf
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
#: candle's tokeniser puts a space before a prompt that has none.
PROMPT = " The capital of France is"
NEW_TOKENS = 6


def main(command: list[str]) -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.gguf")
        write_gguf(AutoModelForCausalLM.from_pretrained(MODEL), path, "Q5_0", tokenizer=tokenizer)
        ours = subprocess.check_output([*command, str(path), PROMPT, str(NEW_TOKENS)], text=True)
        model = AutoModelForCausalLM.from_pretrained(folder, gguf_file=path.name, dtype=torch.float32)
    inputs = tokenizer(PROMPT, return_tensors="pt")
    tokens = model.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False)
    theirs = tokenizer.decode(tokens[0]) + "\n"
    print(ours, end="")
    if ours != theirs:
        sys.exit(f"transformers gives: {theirs}")


if __name__ == "__main__":
    main(sys.argv[1:])
