"""Compares the greedy tokens of the Rust example, whose path is the argument, with those of transformers."""

import subprocess
import sys

import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

PROMPTS = ["The capital of France is", "def fibonacci(n):"]
NEW_TOKENS = 24


def main(example: str) -> None:
    files = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
    folder = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for prompt in PROMPTS:
        inputs = tokenizer(prompt, return_tensors="pt")
        given = inputs.input_ids[0].tolist()
        tokens = model.generate(**inputs, do_sample=False, max_new_tokens=NEW_TOKENS, eos_token_id=None)
        theirs = tokens[0, len(given) :].tolist()
        command = [example, folder, *map(str, [NEW_TOKENS, *given])]
        ours = [int(token) for token in subprocess.check_output(command).split()]
        if ours != theirs:
            sys.exit(f"after {prompt!r} the example gave {ours}, and transformers {theirs}")
        print(f"{len(ours)} equal tokens: {prompt + tokenizer.decode(ours)!r}")


if __name__ == "__main__":
    main(sys.argv[1])
