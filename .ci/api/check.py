"""Holds the `highwater` crate to the names that the released docs show, and its reference to our rules.

`check.py programs RELEASED OUT` writes the whole programs of the released docs into the folder OUT.
`check.py names RELEASED JSON` checks rustdoc's JSON, which is in JSON/{released,today}/FEATURES.
"""

import re
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path

from surface import Item, Surface

#: The names on these pages are C's and Python's.
OTHER_LANGUAGES = {"c.md", "python.md", "pytorch.md", "run.md"}
#: Programs rely on these without naming them.
IMPLIED_TRAITS = {"Clone", "Copy", "Debug", "Display", "Error", "PartialEq", "Eq", "Send", "Sync"}
IMPLIED_TRAITS |= {"Deref", "DerefMut", "From", "FromStr", "Index"}
WITH_EXAMPLES = ("Device", "Pool", "Buffer", "PagedCache", "CacheBlock", "Target", "Placement")
FENCE = re.compile(r"^ *```([^\n]*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


def pages(released: Path) -> dict[str, str]:
    files = [released / "README.md", *sorted(released.glob("docs/*.md"))]
    texts = {file.stem: file.read_text() for file in files if file.name not in OTHER_LANGUAGES}
    contributing = (released / "CONTRIBUTING.md").read_text()
    return texts | {"recipe": contributing.split("\n## Adding a backend\n")[1].split("\n## ")[0]}


def rust_blocks(page: str) -> list[str]:
    return [textwrap.dedent(code) for language, code in FENCE.findall(page) if language.startswith("rust")]


def names_in(page: str) -> set[str]:
    """Each identifier in the page's code, and each pair such as `Pool::builder`."""
    blocks = [re.sub(r'"[^"\n]*"|//.*', "", block) for block in rust_blocks(page)]
    code = " ".join(blocks + re.findall(r"`([^`]+)`", FENCE.sub("", page)))
    return {*re.findall(r"\w+", code), *re.findall(r"\b(?=(\w+::\w+))", code)}


def shown(surface: Surface, released: Path) -> list[Item]:
    """The items that the docs name, and the members that they name of each type that those lead to."""
    texts = pages(released)
    names = {name for page in texts.values() for name in names_in(page)}
    recipe = names_in(texts["recipe"])

    def is_shown(item: Item) -> bool:
        parent = surface.items[item.parent]
        if parent.kind == "module":
            # Other pages use the words of this module, such as `adopt_buffer`, for other things.
            return item.name in (recipe if parent.path == "highwater::backend" else names)
        if parent.path not in held and parent.definition not in reached:
            return False
        if item.kind == "impl":
            return item.name.strip("<>").partition("[")[0] in names | IMPLIED_TRAITS
        if parent.kind == "trait" and item.is_required and parent.path in held:
            return True
        if item.kind in ("function", "assoc_const") and not item.is_method:
            return f"{parent.name}::{item.name}" in names
        return item.name in names

    held: dict[str, Item] = {}
    reached: set[str] = set()
    candidates = [item for item in surface.items.values() if item.parent]
    while found := [item for item in candidates if item.path not in held and is_shown(item)]:
        held |= {item.path: item for item in found}
        reached.update(*(item.mentions for item in found))
    return list(held.values())


def breaks(held: list[Item], released_default: Surface, today: Surface, today_default: Surface) -> Iterator[str]:
    for item in held:
        now = today.items.get(item.path)
        if now is None:
            yield f"{item.path} is gone, but the released docs show it"
        elif now.signature != item.signature:
            yield f"{item.path} has another signature at {now.place} than the released one at {item.place}"
        elif item.path in released_default.items and item.path not in today_default.items:
            yield f"{item.path} is no longer there with the default features"
    paths = {item.path for item in held}
    for item in today.items.values():
        if item.is_required and item.parent in paths and item.path not in paths:
            yield f"{item.path} at {item.place} needs a default, since released implementations of the trait lack it"


def examples(item: Item) -> list[tuple[str, str]]:
    return [(flags, code) for flags, code in FENCE.findall(item.docs) if flags != "text"]


def flaws(today: Surface, bare: Surface) -> Iterator[str]:
    """Where the reference breaks our rules. `bare` is the crate with no feature."""
    visible = [item for item in today.items.values() if not item.is_hidden]
    definitions = {item.definition for item in visible}
    for name in WITH_EXAMPLES:
        methods = [item for item in visible if item.parent == f"highwater::{name}" and item.kind == "function"]
        if not methods:
            yield f"highwater::{name} has no methods to check"
        for item in methods:
            running = [code for flags, code in examples(item) if flags in ("", "rust")]
            if not any("assert" in code and re.search(rf"\b{item.name}\b", code) for code in running):
                yield f"{item.path} at {item.place} needs an example that runs, calls it and asserts something"
    for item in visible:
        if any(re.search(r"\bhighwater_\w+::", code) for _, code in examples(item)):
            yield f"the example of {item.path} at {item.place} names an inner crate: write `highwater::`"
        for unseen in sorted(item.mentions - definitions):
            if "::sealed::" not in unseen:
                yield f"{item.path} at {item.place} mentions {unseen}, which the reference does not show"
        is_optional = item.kind != "impl" and item.path not in bare.items and item.parent in bare.items
        if is_optional and not re.search(r"\bfeature\b[^.]*`", item.docs):
            yield f"{item.path} at {item.place} must name the feature that it needs"


def write_programs(released: Path, folder: Path) -> None:
    for name, page in pages(released).items():
        for number, code in enumerate(code for code in rust_blocks(page) if "fn main(" in code):
            (folder / f"{name.lower()}_{number}.rs").write_text(code)


def check_names(released: Path, folder: Path) -> None:
    today = Surface(folder / "today/all")
    held = shown(Surface(folder / "released/all"), released)
    problems = [
        *breaks(held, Surface(folder / "released/default"), today, Surface(folder / "today/default")),
        *flaws(today, Surface(folder / "today/none")),
    ]
    print(f"the released docs show {len(held)} items, and the crate has {len(today.items)}")
    if problems:
        sys.exit("\n".join(problems))


if __name__ == "__main__":
    command, released, folder = sys.argv[1:]
    {"programs": write_programs, "names": check_names}[command](Path(released), Path(folder))
