"""Checks and generators for the repository. The Makefile runs them."""
