"""Generates the files that the real programs read: the same bytes for the same seed."""

import json
import random
import string
from pathlib import Path

from toolchain import CACHE

HEADERS = ["algorithm", "functional", "map", "memory", "string", "unordered_map", "vector"]
INSTANTIATION = """
struct T@ { int key; std::string name; };
int use@(std::vector<T@> v) {
    std::sort(v.begin(), v.end(), [](auto &a, auto &b) { return a.key < b.key; });
    std::map<int, std::shared_ptr<T@>> by_key;
    std::unordered_map<std::string, T@> by_name;
    for (auto &t : v) { by_key[t.key] = std::make_shared<T@>(t); by_name[t.name] = t; }
    std::function<int()> size = [&] { return int(by_key.size() + by_name.size()); };
    return size();
}
"""


class Author(random.Random):
    """Writes in a made-up vocabulary whose early words are the most common."""

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self.words = ["".join(self.choices(string.ascii_lowercase, k=self.randint(3, 11))) for _ in range(40_000)]

    def phrase(self, length: int) -> str:
        return " ".join(self.words[int(self.random() * self.random() * len(self.words))] for _ in range(length))

    def record(self, number: int) -> dict[str, object]:
        return {
            "id": number,
            "group": self.words[self.randrange(500)],
            "name": self.phrase(2),
            "tags": self.phrase(self.randint(1, 6)).split(),
            "items": [{"sku": self.phrase(1), "qty": self.randrange(50)} for _ in range(self.randint(1, 4))],
        }

    def book(self, number: int) -> str:
        authors = "".join(
            f'<author role="{self.words[self.randrange(8)]}">{self.phrase(2)}</author>'
            for _ in range(self.randint(1, 3))
        )
        return (
            f'<book id="b{number}" year="{self.randrange(1900, 2020)}"><title>{self.phrase(3)}</title>'
            f"{authors}<price>{self.randrange(200)}</price></book>\n"
        )


def inputs(seed: int) -> Path:
    """The folder of inputs for `seed`, written on first use."""
    folder = CACHE / "inputs" / str(seed)
    if folder.exists():
        return folder
    author = Author(seed)
    files = {
        "words.txt": "".join(author.phrase(author.randint(4, 15)) + "\n" for _ in range(40_000)),
        "records.json": json.dumps([author.record(number) for number in range(40_000)]),
        "catalog.xml": f"<catalog>\n{''.join(author.book(number) for number in range(100_000))}</catalog>\n",
        "templates.cpp": "".join(f"#include <{header}>\n" for header in HEADERS)
        + "".join(INSTANTIATION.replace("@", str(number)) for number in range(10)),
    }
    unfinished = folder.with_suffix(".unfinished")
    unfinished.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (unfinished / name).write_text(text)
    return unfinished.rename(folder)
