"""Lets a Position that an earlier release pickled be loaded. A pickle names the modules of its classes."""

import sys

from headrace.readers import options, position

sys.modules[f"{__name__}.position"] = position
sys.modules[f"{__name__}.selection"] = options
