__version__ = "0.2.0"

import sys

from ._compat import OldPaths

sys.meta_path.insert(0, OldPaths())
