"""Reads the code blocks of the manual's pages."""

import re
import subprocess


def blocks(page, language):
    """Each with the number of its first line."""
    text = page.read_text()
    for found in re.finditer(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        yield text.count("\n", 0, found.start(1)) + 1, found[1]


def texts(page, language):
    return [text for _, text in blocks(page, language)]


def whole_diff(old, new):
    """As a page shows it: every line of both files, and no heading."""
    command = ["diff", "--unified=99", old, new]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    return "".join(f"{line.rstrip()}\n" for line in done.stdout.splitlines()[3:])
