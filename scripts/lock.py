"""Print the lock file: the version of each package in this environment."""

import re
from importlib.metadata import distributions

UNPINNED = ("fastai-varlen", "pip")
LINUX_ONLY = ("nvidia-", "cuda-", "triton")  # torch's CUDA libraries

if __name__ == "__main__":
    print("# The development environment. `make lock` writes this file.")
    versions = {re.sub(r"[_.]", "-", package.name.lower()): package.version for package in distributions()}
    for name in sorted(versions.keys() - set(UNPINNED)):
        print(f"{name}=={versions[name]}" + ('; sys_platform == "linux"' if name.startswith(LINUX_ONLY) else ""))
