"""Torch lists its C++ ops anew several times in each export. The suite loads no more of them."""

import functools

import torch._export.utils as utils

utils._materialize_cpp_cia_ops = functools.cache(utils._materialize_cpp_cia_ops)
del __file__  # or it would count as one of each model's source files
