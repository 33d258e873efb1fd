"""For each Python that the suite starts. Collecting garbage takes a third of a short one."""

import atexit
import gc
import os
import sys

gc.set_threshold(100_000, 50, 1000)
atexit.register(gc.freeze)
# In its worker's own TMPDIR, each export's check would precompile Inductor's header again.
if any("run_path('check.py'" in word for word in sys.orig_argv):
    os.environ.pop("TMPDIR", None)
del __file__  # or it would count as one of each model's source files
