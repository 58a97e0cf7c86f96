import re
from pathlib import Path

PAGE = (Path(__file__).parents[2] / "docs" / "deploying.md").read_text()


def example(containing):
    """The manual's first block of code that has these words."""
    return next(one for one in re.findall(r"```\w+\n(.*?)```", PAGE, re.S) if containing in one)
