__version__ = "0.1.0"

import importlib
import sys
from types import ModuleType

from ._moved import MOVED, OldPaths

sys.meta_path.append(OldPaths())


def __getattr__(name: str) -> ModuleType:
    # An old module is also an attribute of the package, as it was once `fastai_varlen.all` had been imported
    if name not in MOVED:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
