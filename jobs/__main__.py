"""`python -m jobs` is the `labelfleet` command."""

from jobs.cli import main

main()
