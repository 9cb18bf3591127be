"""Hands the requirements, extras and keywords in settings.ini to setuptools."""

from configparser import ConfigParser
from pathlib import Path

from setuptools import setup

settings = ConfigParser()
settings.read_string(Path(__file__).with_name("settings.ini").read_text(encoding="utf-8"))

setup(
    keywords=settings["package"]["keywords"].split(),
    install_requires=settings["package"]["requirements"].split(),
    extras_require={name: lines.split() for name, lines in settings["extras"].items()},
)
