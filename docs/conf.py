"""Sphinx's configuration. The source directory is the repository's root, so the pages' relative links hold:

sphinx-build -W -c docs . build/site
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))

project = html_title = "cntk_layers"
extensions = [
    "myst_nb",
    "sphinx.ext.autodoc",
    "sphinx.ext.autosummary",
    "sphinx_copybutton",
    "_extensions.api_reference",
    "_extensions.navigation",
]

root_doc = "README"
include_patterns = ["*.md", "docs/*.md", "docs/api/*.rst", "tutorials/*.md", "tutorials/*.ipynb"]
exclude_patterns = [".*", "build"]

#: For each page, the captions and the pages below it in the sidebar. A page that is not listed fails the build.
navigation = {
    "README": {
        "Start": ["docs/getting-started", "docs/coming-from-pytorch", "tutorials/README", "docs/recipes"],
        "Models": [
            "docs/concepts",
            "docs/layers",
            "docs/sequences",
            "docs/nested-sequences",
            "docs/convolution",
            "docs/transformers",
            "docs/modern-blocks",
            "docs/ops",
            "docs/structured-outputs",
            "docs/decoding",
            "docs/pretrained",
        ],
        "Training": ["docs/fit", "docs/training", "docs/data", "docs/logging", "docs/debugging", "docs/distributed"],
        "Deploying and extending": ["docs/files", "docs/onnx", "docs/compression", "docs/jax", "docs/custom-ops"],
        "For CNTK users": ["docs/moving-from-cntk", "docs/differences", "docs/keras"],
        "Reference": ["docs/api/index", "docs/performance", "CHANGELOG"],
        "Development": ["docs/contributing", "docs/architecture"],
    },
    "tutorials/README": {"": ["tutorials/[0-9]*"]},
    "docs/data": {"": ["docs/data-files", "docs/data-images", "docs/data-speech"]},
}

myst_heading_anchors = 3
nb_execution_mode = "off"
nb_merge_streams = True

#: Names such as `Dense` on these pages may be another library's.
api_unlinked_pages = ["docs/coming-from-pytorch"]
autodoc_typehints = "description"
autodoc_typehints_description_target = "documented_params"
autosummary_generate = False
python_maximum_signature_line_length = 100
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_static_path = ["_static"]
html_css_files = ["site.css"]
html_copy_source = False
html_show_copyright = False
html_theme_options = {"top_of_page_buttons": []}
copybutton_exclude = ".linenos, .gp, .go"
