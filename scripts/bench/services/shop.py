"""A Flask shop. Its catalogue is loaded before the workers fork; they render pages and compress exports."""

import gzip
import json
from random import Random

from flask import Flask, request  # type: ignore[import-not-found, unused-ignore]

app = Flask(__name__)
author = Random(0)
CATALOGUE = [
    {"id": number, "name": f"item {number}", "about": author.randbytes(int(2 ** author.uniform(4, 10))).hex()}
    for number in range(20_000)
]
PAGE = app.jinja_env.from_string(
    "<ul>{% for item in items %}<li id={{ item.id }}><b>{{ item.name | title }}</b>{{ item.about }}{% endfor %}</ul>"
)


def chosen() -> list[dict[str, object]]:
    first = int(request.args["first"])
    return CATALOGUE[first : first + int(request.args["count"])]


def page() -> str:
    return str(PAGE.render(items=chosen()))


def export() -> bytes:
    return gzip.compress(json.dumps(chosen()).encode(), compresslevel=1, mtime=0)


app.add_url_rule("/page", view_func=page)
app.add_url_rule("/export", view_func=export)
