"""Prints the licences of the crates that the command and the Python package are built from."""

import json
import re
import subprocess
from collections import defaultdict
from pathlib import Path
from typing import Any

REPOSITORY = Path(__file__).resolve().parent.parent
SHIPPED = ("baton-cli", "baton-python")
TERMS = re.compile("(un)?licen[cs]e|copying|copyright|notice", re.IGNORECASE)


def crates() -> list[dict[str, Any]]:
    """Leaves out Baton's own, and those that only tests and build scripts use."""
    command = ["cargo", "metadata", "--locked", "--all-features", "--format-version=1"]
    command.append("--filter-platform=x86_64-unknown-linux-gnu")
    metadata = json.loads(subprocess.check_output(command, cwd=REPOSITORY))
    nodes = {node["id"]: node for node in metadata["resolve"]["nodes"]}
    used = [it["id"] for it in metadata["packages"] if it["name"] in SHIPPED]
    for crate in used:
        for dependency in nodes[crate]["deps"]:
            is_linked = any(it["kind"] is None for it in dependency["dep_kinds"])
            if is_linked and dependency["pkg"] not in used:
                used.append(dependency["pkg"])
    return [it for it in metadata["packages"] if it["id"] in used and it["source"]]


def main() -> None:
    users = defaultdict(list)
    print(
        "Baton is built from these Rust crates. `cargo info NAME@VERSION` fetches one's source.\n"
    )
    for crate in crates():
        name = f"{crate['name']}@{crate['version']}"
        print(name, crate["license"], crate["repository"] or "", sep="\t")
        # A crate of C code has that code's terms further down.
        for file in sorted(Path(crate["manifest_path"]).parent.rglob("*")):
            if TERMS.match(file.name) and file.is_file() and file.suffix != ".rs":
                users[file.read_text(errors="replace").strip()].append(name)
    for text, names in users.items():
        print(f"\n{'=' * 80}\n{', '.join(dict.fromkeys(names))}\n\n{text}")


if __name__ == "__main__":
    main()
