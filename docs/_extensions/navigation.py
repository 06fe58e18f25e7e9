"""Adds the `navigation` of conf.py to the pages as hidden tables of contents, so that they stay plain Markdown."""

import shutil

from sphinx.application import Sphinx


def append_toctrees(app: Sphinx, docname: str, source: list[str]) -> None:
    for caption, pages in app.config.navigation.get(docname, {}).items():
        options = [":hidden:", ":glob:", *([f":caption: {caption}"] if caption else [])]
        source[0] += "\n".join(["\n", "```{toctree}", *options, *(f"/{page}" for page in pages), "```"])


def write_index_page(app: Sphinx, error: Exception | None) -> None:
    if error is None and app.builder.name == "html":
        shutil.copyfile(app.outdir / f"{app.config.root_doc}.html", app.outdir / "index.html")


def setup(app: Sphinx) -> None:
    app.add_config_value("navigation", {}, "env")
    app.connect("source-read", append_toctrees)
    app.connect("build-finished", write_index_page)
