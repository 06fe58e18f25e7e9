"""Runs test programs in a subprocess, where they can set resource limits, fork or crash."""

import os
import subprocess
import sys
import textwrap

PRELUDE = """
import resource
import numpy as np
import cntk as C
from cntk import layers

def get_memory_megabytes(field_index=1):
    return int(open("/proc/self/statm").read().split()[field_index]) * resource.getpagesize() >> 20

def limit_address_space(headroom_megabytes):
    limit = get_memory_megabytes(0) + headroom_megabytes << 20
    resource.setrlimit(resource.RLIMIT_AS, (limit, resource.getrlimit(resource.RLIMIT_AS)[1]))
"""


def run_script(source, cache_directory=""):
    environment = {**os.environ, "CNTK_LAYERS_CACHE": str(cache_directory), "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(source)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300, check=False)
