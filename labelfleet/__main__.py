"""`python -m labelfleet` is the `labelfleet` command."""

from labelfleet.jobs.cli import main

main()
