"""Print each requirement of settings.ini at the lowest version that it allows, for `make lowest`."""

import configparser
import re

# tensordict is left out: its lowest version needs a newer torch than ours does
LEFT_OUT = {"tensordict", "dev"}


def main() -> None:
    settings = configparser.ConfigParser()
    settings.read("settings.ini")
    extras = [lines for name, lines in settings["extras"].items() if name not in LEFT_OUT]
    for requirement in "\n".join([settings["package"]["requirements"], *extras]).split():
        print(re.sub(r">=([^,]+).*", r"==\1", requirement))


if __name__ == "__main__":
    main()
