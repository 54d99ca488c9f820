"""Parameters that arrive as text: in a query string, or as lists on /v2."""

import re
from typing import Any

_INTEGER = re.compile(r" *[+-]?[0-9]{1,30} *")
_NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")


def from_text(text: str, types: set[str]) -> Any:
    """What does not read as one of `types` stays text, for validation to refuse by name."""
    # A bare number and a list of one may mean different things, as they do for pooling.
    if "array" in types and not ("integer" in types and _INTEGER.fullmatch(text)):
        listed = text.strip("[]() ").removesuffix(",")
        return [from_text(item, {"integer"}) for item in listed.split(",")] if listed else []
    if "boolean" in types:
        return {"true": True, "false": False, "1": True, "0": False}.get(text.lower(), text)
    if "integer" in types and _INTEGER.fullmatch(text):
        return int(text)
    if "number" in types and len(text) < 99 and _NUMBER.fullmatch(text):
        return float(text)
    return text
