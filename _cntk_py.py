"""Makes `import _cntk_py`, as in CNTK's examples, give `cntk.cntk_py`."""

import sys

from cntk_layers.compat import cntk_py

sys.modules[__name__] = cntk_py
