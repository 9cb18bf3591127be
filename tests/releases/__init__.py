"""What each release stored, in a folder named after its commit. `python -m tests.releases.store` adds one."""
