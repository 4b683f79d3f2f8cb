"""What a program can name through the `highwater` crate, read from rustdoc's JSON."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Json = dict[str, Any]

#: Keys that say where a thing is written or what is inside it, and not how it is used.
NOT_SIGNATURE = {"impls", "implementations", "items", "variants", "has_body", "const", "value", "discriminant"}
NOT_SIGNATURE |= {"has_stripped_fields", "has_stripped_variants", "is_crate", "is_stripped", "provided_trait_methods"}


@dataclass(frozen=True)
class Item:
    """A module, type, function, field, variant or constant, or a type's implementation of a trait."""

    #: As a program writes it, such as `highwater::Pool::alloc`. An implementation is `highwater::Pool::<Clone>`.
    path: str
    kind: str
    #: Where it is defined, which is the same for all of its paths.
    definition: str
    #: Equal for two items that are used in the same way. The names of parameters are no part of it.
    signature: str
    #: The definitions of our own types and traits in the signature.
    mentions: frozenset[str]
    docs: str
    place: str
    is_hidden: bool
    #: Whether it is a function that takes `self`.
    is_method: bool
    #: Whether it is a trait's function that each implementation must have.
    is_required: bool

    @property
    def parent(self) -> str:
        return self.path.rpartition("::")[0]

    @property
    def name(self) -> str:
        return self.path.rpartition("::")[2]


class Crate:
    def __init__(self, file: Path) -> None:
        self.json: Json = json.loads(file.read_text())
        own = {key: path for key, path in self.json["paths"].items() if path["crate_id"] == 0}
        self.ids = {(path["kind"], *path["path"]): key for key, path in own.items()}

    def item(self, key: int | str) -> Json:
        item: Json = self.json["index"][str(key)]
        return item

    def path(self, key: int) -> list[str]:
        path: list[str] = self.json["paths"][str(key)]["path"]
        return path

    def plain(self, value: object, mentions: set[str]) -> object:
        """`value` without this file's ids. A type is known by its crate and name, so it may move between modules."""
        if isinstance(value, list):
            return [self.plain(each, mentions) for each in value]
        if not isinstance(value, dict):
            return value
        node: Json = value
        if "id" in node:
            path = self.path(node["id"])
            if path[0].startswith("highwater"):
                mentions.add("::".join(path))
            node = {"type": f"{path[0]}::{path[-1]}", "args": node["args"]}
        if "is_c_variadic" in node:
            node = node | {"inputs": [[name == "self", type_] for name, type_ in node["inputs"]]}
        if "fields" in node:
            node = {}
        if isinstance(fields := node.get("tuple"), list) and not any(isinstance(each, dict) for each in fields):
            node = {"tuple": [None if each is None else self.item(each)["inner"] for each in fields]}
        return {key: self.plain(each, mentions) for key, each in node.items() if key not in NOT_SIGNATURE}


class Surface:
    """Every public path under `highwater`, with re-exports followed into the other crates of `folder`."""

    def __init__(self, folder: Path) -> None:
        self.crates = {file.stem: Crate(file) for file in folder.glob("highwater*.json")}
        root = self.crates["highwater"]
        items = self._walk(root, root.item(root.json["root"]), "highwater", is_hidden=False)
        self.items = {item.path: item for item in items}

    def _walk(self, crate: Crate, item: Json, path: str, *, is_hidden: bool) -> Iterator[Item]:
        [(kind, inner)] = item["inner"].items()
        is_hidden |= hides(item)
        mentions: set[str] = set()
        signature = json.dumps(crate.plain(item["inner"], mentions), sort_keys=True)
        is_function = kind == "function"
        yield Item(
            path,
            kind,
            "::".join(crate.path(item["id"])) if str(item["id"]) in crate.json["paths"] else path,
            signature,
            frozenset(mentions),
            item["docs"] or "",
            f"{item['span']['filename']}:{item['span']['begin'][0]}" if item["span"] else "",
            is_hidden,
            is_method=is_function and any(name == "self" for name, _ in inner["sig"]["inputs"]),
            is_required=is_function and not inner["has_body"],
        )
        if kind == "module":
            yield from self._contents(crate, inner, path, is_hidden=is_hidden)
        elif kind in ("struct", "enum", "variant", "trait"):
            for member in members(crate, inner):
                name = member["name"] or f"<{trait_name(crate, member['inner']['impl'])}>"
                yield from self._walk(crate, member, f"{path}::{name}", is_hidden=is_hidden)

    def _contents(self, crate: Crate, module: Json, path: str, *, is_hidden: bool) -> Iterator[Item]:
        for item in map(crate.item, module["items"]):
            use = item["inner"].get("use")
            if use is None:
                yield from self._walk(crate, item, f"{path}::{item['name']}", is_hidden=is_hidden)
                continue
            target, is_use_hidden = crate.json["paths"][str(use["id"])], is_hidden or hides(item)
            home = self.crates.get(target["path"][0])
            if home is None:
                name = "::".join([target["path"][0], target["path"][-1]])
                used = f"{path}::{use['name']}"
                yield Item(used, "foreign", name, name, frozenset(), "", "", is_use_hidden, False, False)
                continue
            found = home.item(home.ids[target["kind"], *target["path"]])
            if use["is_glob"]:
                yield from self._contents(home, found["inner"]["module"], path, is_hidden=is_use_hidden)
            else:
                yield from self._walk(home, found, f"{path}::{use['name']}", is_hidden=is_use_hidden)


def hides(item: Json) -> bool:
    return {"other": "#[doc(hidden)]"} in item["attrs"]


def trait_name(crate: Crate, implementation: Json) -> str:
    """Such as `Clone`, or `From[DriverError]` for a trait that one type may implement many times."""
    trait = implementation["trait"]
    arguments = (trait["args"] or {}).get("angle_bracketed", {}).get("args", [])
    types = [each["type"].get("resolved_path") for each in arguments if "type" in each]
    return crate.path(trait["id"])[-1] + "".join(f"[{crate.path(each['id'])[-1]}]" for each in types if each)


def members(crate: Crate, inner: Json) -> Iterator[Json]:
    """A type's named fields, variants, functions and constants, and the traits that it implements."""
    shape = inner.get("kind")
    fields = (shape.get("plain") or shape.get("struct") or {}).get("fields", []) if isinstance(shape, dict) else []
    yield from map(crate.item, fields + inner.get("variants", []) + inner.get("items", []))
    for item in map(crate.item, inner.get("impls", [])):
        implementation = item["inner"]["impl"]
        if implementation["trait"] is None:
            yield from map(crate.item, implementation["items"])
        elif not implementation["blanket_impl"] and not implementation["is_negative"]:
            yield item
