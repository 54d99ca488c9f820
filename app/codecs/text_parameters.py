"""Parameters that arrive as text: in a query string, or as lists on /v2."""

import re
from typing import Any

_INTEGER = re.compile(r"[+-]?[0-9]{1,30}")
_NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")


def from_text(text: str, types: set[str]) -> Any:
    """What does not read as one of `types` stays text, for validation to refuse by name."""
    if "array" in types:
        items = text.strip("[]() ").split(",") if text else []
        return [from_text(item.strip(), {"integer"}) for item in items]
    if "boolean" in types:
        return {"true": True, "false": False, "1": True, "0": False}.get(text.lower(), text)
    if "integer" in types and _INTEGER.fullmatch(text):
        return int(text)
    if "number" in types and len(text) < 99 and _NUMBER.fullmatch(text):
        return float(text)
    return text
