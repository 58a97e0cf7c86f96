"""`report.html`: one file that needs no network, for a run or a sweep."""

REPORT = "report.html"
