"""Write the manual's tables of settings from their descriptions.

python -m tools.write_settings
"""

import re
from pathlib import Path

from pydantic import BaseModel, ByteSize

from tensorserve.kernels.runtime import RuntimeConfig
from tensorserve.settings import AccessConfig, LimitConfig, ServerConfig

PAGE = Path(__file__).parent.parent / "docs" / "settings.md"
SECTIONS = {
    each.__name__: each for each in (ServerConfig, AccessConfig, RuntimeConfig, LimitConfig)
}


def shown(default: object) -> str:
    if isinstance(default, ByteSize):
        return default.human_readable(separator=" ").replace(".0 ", " ")
    if isinstance(default, float):
        return f"{default:g}".replace("e+", "e")
    return "none" if default in (None, "", ()) else str(default).lower()


def table(section: type[BaseModel]) -> str:
    rows = ["| Name | Default | Meaning |", "| --- | --- | --- |"]
    for name, field in section.model_fields.items():
        meaning, _, default = (field.description or "").removesuffix(".").partition(". Default: ")
        rows.append(f"| `{name.upper()}` | {default or shown(field.default)} | {meaning} |")
    return "\n".join(rows)


def with_tables(page: str) -> str:
    return re.sub(
        r"<!-- (\w+) -->.*?<!-- /\1 -->",
        lambda match: f"<!-- {match[1]} -->\n\n{table(SECTIONS[match[1]])}\n\n<!-- /{match[1]} -->",
        page,
        flags=re.DOTALL,
    )


if __name__ == "__main__":
    PAGE.write_text(with_tables(PAGE.read_text()))
