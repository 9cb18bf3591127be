"""Print what `make lowest` installs: each requirement of settings.ini at its floor, and what the tests need."""

import configparser
import re

NO_TEST_NEEDS = ("fastai_varlen", "nbdev", "fastcore", "python-fasthtml", "build", "ruff", "mypy", "import-linter")
BESIDE = ["ipython", "pyparsing<3.3"]  # a later pyparsing warns of how the oldest matplotlib calls it


def main() -> None:
    settings = configparser.ConfigParser()
    settings.read("settings.ini")
    extras = dict(settings["extras"])
    del extras["tensordict"]  # its lowest version needs a newer torch than ours
    for_tests = [one for one in extras.pop("dev").split() if not one.startswith(NO_TEST_NEEDS)]
    ours = " ".join([settings["package"]["requirements"], *extras.values()]).split()
    print(*(re.sub(r">=([^,]+).*", r"==\1", one) for one in ours), *for_tests, *BESIDE, sep="\n")


if __name__ == "__main__":
    main()
