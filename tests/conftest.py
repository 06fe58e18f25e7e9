import os
import subprocess
import sys
from pathlib import Path

import hypothesis
import pytest

# Tests neither read nor fill the user's compilation cache.
os.environ["CNTK_LAYERS_CACHE"] = ""

# On a GPU, matmuls would round to TF32, and the first process would take most of the memory.
os.environ.update(JAX_DEFAULT_MATMUL_PRECISION="highest", XLA_PYTHON_CLIENT_PREALLOCATE="false")

# Scripts that tests start use this checkout too.
os.environ["PYTHONPATH"] = str(Path(__file__).resolve().parent.parent)

# Examples call the hub through `tokenizers` too, and httpcore2 2.19 cannot connect with a timeout of over 24 days.
if int(os.environ.get("HF_HUB_ETAG_TIMEOUT") or 0) > 2_000_000:
    os.environ["HF_HUB_ETAG_TIMEOUT"] = "2000000"

hypothesis.settings.register_profile("quick", max_examples=12, deadline=None, derandomize=True, database=None)
hypothesis.settings.load_profile("quick")


@pytest.fixture(scope="module", params=["xla", "cpu", "gpu"])
def backend(request):
    """Each back end in turn. A test activates it with `support.use_backend`."""
    # JAX must not be imported before the environment is set.
    from tests.support import BACKENDS

    return BACKENDS[request.param]


@pytest.fixture(scope="module")
def cpu_device():
    """Makes the CPU the default device, on a machine with a GPU too."""
    import jax

    with jax.default_device("cpu"):
        yield


@pytest.fixture(scope="session")
def site_packages(tmp_path_factory):
    """A directory into which the wheel of the committed source is installed."""
    source, site = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("site")
    subprocess.run(["git", "clone", "--quiet", Path(__file__).resolve().parent.parent, source], check=True)
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, source], check=True)
    return site
