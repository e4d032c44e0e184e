"""What a piece of text spells: nothing, a number, a time, a code or a word."""

import datetime
import functools
import math
import re
from typing import Any

from dateutil import parser

MISSING, NUMBER, DURATION, TIME, CLOCK = "missing", "number", "duration", "time", "clock"
DATE = "date"  # whose day and month could stand in either order
CODE = "code"  # such as "01010" or "A7", which says that its column's whole numbers are names too
WORD, AMBIGUOUS = "word", "ambiguous"  # the last looks like a number: "1,234" or "5%"
LARGEST = 1e100  # of a number, since squares have to fit in float64

_LONGEST = 64  # characters, beyond which text is a word
_NOTHING = {"", "na", "n/a", "#n/a", "<na>", "nan", "-nan", "nat", "null", "none", "\\n", "?", "-"}
_TRUTHS = {"false": 0, "true": 1}
_WHOLE = re.compile(r"[-+]?[0-9]+")
_PADDED = re.compile(r"0[0-9]+|[0-9]{16,}")
_LETTERS_AND_DIGITS = re.compile(r"[a-z]+[-_]?[0-9]\w*|[0-9]+[a-z]\w*")
_FORMATTED = re.compile(r"[-+]?[$€£¥]?\s?[0-9][0-9.,]*\s?[%€]?")
_CLOCK = re.compile(r"\d\d?:\d\d(:\d\d(\.\d+)?)?(\s?[ap]m)?|\d\d?\.\d\d\.\d\d")
_YEAR_LAST = re.compile(r"\d\d?([-/])\d\d?\1\d\d(\d\d)?\b|\d\d?\.\d\d?\.\d{4}\b")
_YEAR_FIRST = re.compile(r"\d{4}(([-/.])\d\d?\2\d\d?(?!\d)|\d{4}t\d)")
_MONTH_NAMED = re.compile(
    r"(?=.*\d\D+\d\d).*\b(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\b"
)
_EPOCH = datetime.datetime(1970, 1, 1)


def interpret(text: str) -> tuple[str, Any]:
    """The kind, and the number or the seconds. A `DATE` has two: day first, and month first."""
    return _interpret(text.strip()) if len(text) <= _LONGEST else (WORD, None)


def seconds(time: datetime.date) -> float:
    """Whole seconds since 1970 in UTC. A time without a zone is taken to be in UTC."""
    found = 86_400 * (datetime.date.toordinal(time) - _EPOCH.toordinal())
    if isinstance(time, datetime.datetime):
        found += 3600 * time.hour + 60 * time.minute + time.second
        if time.tzinfo is not None and (offset := time.utcoffset()):
            found -= offset // datetime.timedelta(seconds=1)
    return float(found)


@functools.lru_cache(maxsize=2**12)
def _interpret(text: str) -> tuple[str, Any]:
    lower = text.lower()
    if lower in _NOTHING:
        return MISSING, None
    if lower in _TRUTHS:
        return NUMBER, _TRUTHS[lower]
    if _WHOLE.fullmatch(text):
        return CODE if _PADDED.fullmatch(text) else NUMBER, int(text)
    try:
        if abs(number := float(text)) <= LARGEST and "_" not in text:
            return NUMBER, number
    except ValueError:
        pass
    try:
        if found := _time(text, lower):
            return found
    except (ValueError, OverflowError):
        pass
    if _LETTERS_AND_DIGITS.fullmatch(lower):
        return CODE, None
    return AMBIGUOUS if _FORMATTED.fullmatch(text) and text.count(".") < 2 else WORD, None


def _time(text: str, lower: str) -> tuple[str, Any] | None:
    """The patterns only keep the parser, which finds a date in almost anything, off other text."""
    if _CLOCK.fullmatch(lower):
        return CLOCK, seconds(_parse(text if ":" in text else text.replace(".", ":")))
    if _YEAR_LAST.match(text):
        both = _parse(text, dayfirst=True), _parse(text, dayfirst=False)
        first = int(re.split(r"\D", text)[0])
        fits = both[0].day == first, both[1].month == first
        readings = tuple(seconds(t) if fit else math.nan for t, fit in zip(both, fits, strict=True))
        return (DATE, readings) if any(fits) else (TIME, seconds(both[0]))
    if _YEAR_FIRST.match(lower):
        try:
            return TIME, seconds(datetime.datetime.fromisoformat(text))  # 100 times faster
        except ValueError:
            return TIME, seconds(_parse(text))
    return (TIME, seconds(_parse(text))) if _MONTH_NAMED.match(lower) else None


def _parse(text: str, dayfirst: bool = False) -> datetime.datetime:
    """A zone that is only named, such as EST, is dropped, which leaves the local clock."""
    return parser.parse(text, default=_EPOCH, dayfirst=dayfirst, tzinfos=lambda _, offset: offset)
