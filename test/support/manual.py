"""The README and the other pages, as code, commands and links."""

import re
import shlex

from support.data import REPOSITORY

_FOLDERS = (".", "docs", "benchmarks", "engines", "config/*")
PAGES = sorted(page for folder in _FOLDERS for page in REPOSITORY.glob(f"{folder}/*.md"))
_FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def name_of(page):
    return str(page.relative_to(REPOSITORY))


def blocks(page, language):
    return [code for found, code in _FENCED.findall(page.read_text()) if found == language]


def prose(page):
    return _FENCED.sub("", page.read_text())


def commands(page, start):
    """The words of each line of a code block that begins with `start`."""
    lines = re.findall(rf"^(?:    )?({start}\b.*)", page.read_text(), re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


def quoted_commands(page, start):
    """The same within sentences and tables, where a command may be incomplete."""
    return [shlex.split(text) for text in re.findall(rf"`({start} [^`]+)`", prose(page))]


def links(page):
    return re.findall(r"\]\(([^)\s]+)\)", prose(page))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def tables(page):
    """Each table's rows as cells, with its heading first."""
    found = re.findall(r"^(\|.*\n)\|[-|]+\n((?:\|.*\n)+)", prose(page), re.MULTILINE)
    return [
        [[cell.strip() for cell in line.split("|")[1:-1]] for line in (heading + rows).splitlines()]
        for heading, rows in found
    ]
