"""Standard and third-party names that CNTK's modules import, and that their wildcard imports therefore export."""

import collections
import ctypes
import enum
import numbers
import os
import platform
import sys
import time
import uuid
import warnings
from collections import defaultdict
from enum import Enum, unique
from warnings import warn

import numpy as np
