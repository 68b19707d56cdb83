"""Prints the manual's Python reference, from the signatures and docstrings of the package in a folder."""

import sys
import textwrap
from collections.abc import Iterator

import griffe

HEADING = """# Python reference

Every public name of the package. [The guide](python.md) has examples. `.ci/surface` makes this page from the docstrings.
"""
COLUMNS = {"parameters": "Argument", "attributes": "Attribute", "raises": "Raises"}


def signature(name: str, function: griffe.Function) -> str:
    words: list[str] = []
    for parameter in function.parameters:
        if parameter.name == "self" or parameter.name.startswith("_"):
            continue
        if parameter.kind is griffe.ParameterKind.keyword_only and "*" not in words:
            words.append("*")
        if parameter.kind is griffe.ParameterKind.var_keyword:
            words.append(f"**{parameter.name}")
        else:
            words.append(parameter.name + (f"={parameter.default}" if parameter.default else ""))
    return textwrap.fill(f"{name}({', '.join(words)})", 110, subsequent_indent="    ")


def section(part: griffe.DocstringSection) -> str:
    kind = part.kind.value
    if kind == "text":
        return part.value
    if kind == "returns":
        return "Returns " + " ".join(" ".join(item.description.split()) for item in part.value)
    rows = [
        f"| `{item.annotation if kind == 'raises' else item.name}` | {' '.join(item.description.split())} |"
        for item in part.value
    ]
    return "\n".join(
        [f"| {COLUMNS[kind]} | {'When' if kind == 'raises' else 'Meaning'} |", "|---|---|", *rows]
    )


def entry(name: str, item: griffe.Object | griffe.Alias, level: int) -> Iterator[str]:
    """The paragraphs on `item`, and then on its public members. One with no docstring has none."""
    if item.docstring is None:
        return
    yield f"{'#' * level} `{name}`"
    function = item.members.get("__init__") if item.is_class and "dataclass" not in item.labels else item
    if function is not None and function.is_function:
        yield f"```text\n{signature(name.rpartition('.')[2], function)}\n```"
    yield from map(section, item.docstring.parse("google", returns_named_value=False, warnings=False))
    for member, value in item.members.items() if item.is_class else ():
        if not member.startswith("_"):
            yield from entry(f"{item.name}.{member}", value, level + 1)


def main(folder: str) -> None:
    package = griffe.load("warploom", search_paths=[folder], allow_inspection=False)
    print(HEADING)
    for module in (package, package["torch"]):
        names = [name for name in module.exports if not name.startswith("_")]
        for name in sorted(names, key=lambda name: module[name].is_class):
            print(*entry(f"{module.path}.{name}", module[name], 2), sep="\n\n", end="\n\n")


if __name__ == "__main__":
    main(sys.argv[1])
