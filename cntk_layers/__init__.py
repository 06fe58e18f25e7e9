"""CNTK 2.7's Python API on JAX."""

from cntk_layers import checkout

# isort: split
from cntk_layers import (
    compat,
    contrib,
    debugging,
    decoding,
    formats,
    layers,
    learners,
    logging,
    ops,
    pretrained,
    readers,
    runtime,
    train,
    workflow,
)
from cntk_layers.compat.renamed import raise_missing_attribute as __getattr__
from cntk_layers.formats import *
from cntk_layers.graph import *
from cntk_layers.graph.seeds import set_fixed_random_seed
from cntk_layers.learners import *
from cntk_layers.ops import *
from cntk_layers.readers import INFINITELY_REPEAT, MinibatchData
from cntk_layers.runtime.compile_options import set_mixed_precision
from cntk_layers.runtime.devices import *
from cntk_layers.train import *
from cntk_layers.values import *
from cntk_layers.workflow import *

__version__ = "2.7"

compat.install_module_paths()
