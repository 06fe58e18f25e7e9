"""Writes the API reference's pages into docs/api, and links the names in the manual's inline code to them."""

import builtins
import functools
import inspect
import re
from pathlib import Path

from docutils import nodes
from sphinx import addnodes
from sphinx.application import Sphinx
from sphinx.ext.napoleon import Config, GoogleDocstring

import cntk

from .public_api import PAGES, Page, collect_members, list_attributes

INDEX_PAGE = """\
API reference
=============

Programs write ``import cntk as C``, so ``cntk.relu`` here is ``C.relu``. Shapes are those of one sample: they leave out
the :doc:`dynamic axes </docs/concepts>`, batch and sequence. Examples assume ``import numpy as np``.

.. toctree::
   :maxdepth: 1

"""


def format_entry(name: str, member: object, page_members: dict[str, object]) -> list[str]:
    if not inspect.isclass(member):
        return [f".. autofunction:: {name}", ""]
    # Methods of a base class on the same page are described there alone.
    bases = [
        (base_name, base) for base in member.__mro__[1:] for base_name, each in page_members.items() if each is base
    ]
    attributes = [each for each in list_attributes(member) if not any(hasattr(base, each) for _, base in bases)]
    options = [f"   :members: {', '.join(attributes)}", "   :inherited-members:"] if attributes else []
    notes = [f"   A subclass of :class:`~{base_name}`." for base_name, _ in bases[:1]]
    return [f".. autoclass:: {name}", *options, "", *notes, ""]


def format_page(page: Page, members: dict[str, object]) -> str:
    names = [name.rpartition(".")[2] for name in members]
    lines = [page.title, "=" * len(page.title), "", f".. currentmodule:: {page.module}", ""]
    lines += [".. autosummary::", "   :signatures: none", "", *(f"   {name}" for name in names), ""]
    for name, member in zip(names, members.values(), strict=True):
        lines += format_entry(name, member, members)
    return "\n".join(lines)


def write_pages(app: Sphinx) -> None:
    directory = Path(app.confdir, "api")
    directory.mkdir(exist_ok=True)
    texts = {f"{page.slug}.rst": format_page(page, members) for page, members in collect_members().items()}
    texts["index.rst"] = INDEX_PAGE + "".join(f"   {page.slug}\n" for page in PAGES)
    for path in directory.iterdir():
        if path.name not in texts:
            path.unlink()
    for name, text in texts.items():
        # Sphinx reads a page again if its modification time has changed.
        if not (directory / name).exists() or (directory / name).read_text(encoding="utf-8") != text:
            (directory / name).write_text(text, encoding="utf-8")


def convert_to_rst(docstring: str) -> list[str]:
    """Rewrite a docstring, which has Google's sections and Markdown's code spans, as reStructuredText."""

    def convert_match(match: re.Match[str]) -> str:
        return match["example"] or (rf"\ ``{match['code']}``\ " if match["code"] else rf"\{match[0]}")

    pattern = r"(?P<example>^ *>>> .*(?:\n *\S.*)*)|`(?P<code>[^`]+)`|[*|]"
    text = re.sub(pattern, convert_match, docstring, flags=re.MULTILINE)
    # Napoleon takes the text before a colon for a type, in a result and in a property. Ours are in the annotations.
    text = re.sub(r"^(Returns:\n +)", r"\1: ", text.replace("\\ \n", "\n"), flags=re.MULTILINE)
    return GoogleDocstring(text, Config(napoleon_use_ivar=True), what="function").lines()


def process_docstring(app: Sphinx, what: str, name: str, member: object, options: object, lines: list[str]) -> None:
    lines[:] = convert_to_rst("\n".join(lines))


@functools.cache
def index_link_targets() -> dict[str, str]:
    """Map the spellings that pages use, such as `C.layers.Dense` and `Dense`, to full names."""
    full_names = [name for members in collect_members().values() for name in members]
    short_names = [name.rpartition(".")[2] for name in full_names]
    targets = {
        short: full
        for short, full in zip(short_names, full_names, strict=True)
        # A bare lowercase word, such as `mean`, is as likely to be an argument's name.
        if short_names.count(short) == 1 and re.search("[A-Z_]", short)
    }
    targets |= {name.replace("cntk.", "C.", 1): name for name in full_names}
    return targets | {f"model.{name}": f"cntk.Function.{name}" for name in list_attributes(cntk.Function)}


def link_inline_code(app: Sphinx, doctree: nodes.document) -> None:
    if app.env.docname in app.config.api_unlinked_pages:
        return
    for literal in list(doctree.findall(nodes.literal)):
        target = index_link_targets().get(literal.astext().partition("(")[0])
        if target and isinstance(literal.parent, nodes.paragraph):
            link = addnodes.pending_xref("", literal.deepcopy(), refdomain="py", reftype="obj", reftarget=target)
            literal.replace_self(link)


def unlink_builtins(app: Sphinx, doctree: nodes.document) -> None:
    """Keep Sphinx from resolving a built-in in an annotation, such as `type`, to a property of that name."""
    for link in list(doctree.findall(addnodes.pending_xref)):
        if link["reftype"] == "class" and hasattr(builtins, link["reftarget"]):
            link.replace_self(link.children)


def setup(app: Sphinx) -> None:
    app.add_config_value("api_unlinked_pages", [], "env")
    app.connect("builder-inited", write_pages)
    app.connect("autodoc-process-docstring", process_docstring)
    app.connect("doctree-read", link_inline_code)
    app.connect("doctree-read", unlink_builtins)
