"""Run a script at a tiny scale, and read the report that it writes. Times are never judged."""

import re


def tiny_run(script, folder, *flags, name="*"):
    """The cells of each row of the report's tables, without the first header."""
    script.main([*flags, "--tiny", "--out", str(folder)])
    return table(folder, name)


def table(folder, name):
    (path,) = folder.glob(f"{name}.md")
    text = path.read_text(encoding="utf-8")
    assert "nan" not in text and "Tiny run" in text
    rows = [line.split("|")[1:-1] for line in text.splitlines() if line.startswith("|")]
    return [[cell.strip() for cell in row] for row in rows[2:]]


def numbers(cell):
    return [float(text) for text in re.findall(r"-?\d+(?:\.\d+)?", cell.replace(",", ""))]


def number(cell):
    return numbers(cell)[0]


def cells(rows, *start):
    """The rest of the row that begins with these cells."""
    return next(row[len(start) :] for row in rows if tuple(row[: len(start)]) == start)
