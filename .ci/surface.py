"""Lists every public signature in rustdoc's pages for a crate, one a line.

The pages show the crate as users see it: with the items that it re-exports, and without the hidden ones.

cargo-public-api and cargo-semver-checks cannot do this. Both read rustdoc's JSON, which needs a nightly compiler or
RUSTC_BOOTSTRAP, and which holds only the name of an item that is re-exported from another crate. Half of the surface is
such items: `Builder`, `Value`, `Expr`, `DType` and `Error` could lose every method unnoticed. Run on the crates beneath
instead, the tools would hold those crates' internals to the same promise.
See https://github.com/obi1kenobi/cargo-semver-checks/issues/638.
"""

import html
import re
import sys
from pathlib import Path

DECLARATION = re.compile(r'<pre class="rust item-decl">(.*?)</pre>', re.DOTALL)
HEADER = re.compile(r'<h[34] class="code-header">(.*?)</h[34]>', re.DOTALL)
# Each release of Rust may add other automatic traits.
AUTOMATIC = re.compile(r"\b(Freeze|\w*Unpin|\w*UnwindSafe|StructuralPartialEq) for ")
# The methods of these are other crates' promises.
FOREIGN = {"bf16", "f16"}


def plain(markup: str) -> str:
    markup = re.sub(r"<summary.*?</summary>|<a [^>]*class=\"tooltip\".*?</a>", "", markup)
    text = html.unescape(re.sub(r"<[^>]*>", "", markup.replace('<div class="where">', " ")))
    return re.sub(r",? \)", ")", " ".join(text.split()).replace("( ", "("))


def signatures(page: str) -> list[str]:
    page = page.split('id="blanket-implementations"')[0]
    headers = (plain(header) for header in HEADER.findall(page))
    # A trait's methods are in its declaration, and follow from the line that says who implements it.
    kept = [line for line in headers if re.match(r"pub |impl.* for ", line) and not AUTOMATIC.search(line)]
    return [plain(declaration) for declaration in DECLARATION.findall(page)] + sorted(set(kept))


def main(folder: Path) -> None:
    for path in sorted(folder.rglob("*.*.html")):
        name = "::".join([*path.relative_to(folder).parent.parts, path.name.split(".")[1]])
        lines = signatures(path.read_text(encoding="utf-8"))
        for line in lines[:1] if name in FOREIGN else lines:
            print(f"{name}: {line}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
