"""Runs the commands and the Python examples of an earlier release's manual, in the current folder.

    released.py WARPLOOM PAGE...

WARPLOOM is the command to test. The Python examples use the installed package. The surface snapshot stands in for the
Rust examples.
"""

import re
import shlex
import subprocess
import sys
from pathlib import Path

COMMAND = re.compile(r"^ *(?:warploom|cargo run --release --) (?!=)(.*)", re.MULTILINE)
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
#: Commands that measure a GPU. They get a device that no machine has, and must get as far as opening it.
MEASURING = ("bench", "selftest", "tune")


def run_command(warploom: str, line: str) -> None:
    is_measuring = line.startswith(MEASURING)
    if is_measuring:
        line = re.sub(r" --device \S+| #.*", "", line) + " --device cuda:99"
    arguments = [warploom, *shlex.split(line, comments=True)]
    result = subprocess.run(arguments, capture_output=True, text=True, check=False)
    status = 1 if is_measuring or line.endswith("# fails") else 0
    if result.returncode != status or (is_measuring and "cuda" not in result.stderr.lower()):
        sys.exit(f"warploom {line}: exit status {result.returncode}\n{result.stderr}")


def main(warploom: str, *pages: str) -> None:
    texts = [Path(page).read_text("utf-8") for page in pages]
    commands = [line for text in texts for line in COMMAND.findall(text.replace("\\\n", " "))]
    examples = [EXAMPLE.findall(text) for text in texts]
    if not commands or not any(examples):
        sys.exit("the pages have no commands, or no Python examples")
    for line in commands:
        run_command(warploom, line)
    for blocks in examples:
        exec("\n".join(blocks), {})  # noqa: S102
    print(f"{len(commands)} commands and {sum(map(len, examples))} Python examples ran")


if __name__ == "__main__":
    main(*sys.argv[1:])
