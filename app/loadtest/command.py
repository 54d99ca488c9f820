"""The command's options and its report."""

import importlib.util
import json
import os
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit

import typer
from rich import box
from rich.console import Console
from rich.table import Column, Table

from tensorserve.kernels.errors import TensorserveError
from tensorserve.loadtest.tally import Summary
from tensorserve.settings import PREFIX


def load_test(
    url: Annotated[str, typer.Argument(help="Such as http://127.0.0.1:8000.")],
    model: Annotated[
        str | None, typer.Option(help="Default: a mix of the built-in operations.")
    ] = None,
    model_version: Annotated[str | None, typer.Option(help="Default: the newest.")] = None,
    file: Annotated[
        Path | None,
        typer.Option(
            "--input",
            metavar="FILE.npz",
            exists=True,
            dir_okay=False,
            help="The model's inputs by name. Default: made up from its metadata.",
        ),
    ] = None,
    parameter: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="For the model; may be repeated.")
    ] = None,
    users: Annotated[int, typer.Option(min=1, help="Each has one request in flight.")] = 8,
    seconds: Annotated[float, typer.Option(min=0.1, help="How long to send requests.")] = 15,
    as_json: Annotated[bool, typer.Option("--json", help="Report in JSON.")] = False,
) -> None:
    """Put a server under load, check its answers, and report rate, latency and errors."""
    if not _is_http(url):
        raise typer.BadParameter("write it as http://HOST:PORT or https://HOST", param_hint="URL")
    if not model and (model_version or file or parameter):
        raise typer.BadParameter("--input, --parameter and --model-version need --model")
    parameters = dict(map(_parameter, parameter or ()))
    if not importlib.util.find_spec("locust"):
        raise TensorserveError('this needs Locust; in a clone, run: pip install ".[load-test]"')
    # Patching `ssl` after its import breaks it, and Locust's fast client needs no patches.
    os.environ["LOCUST_SKIP_MONKEY_PATCH"] = "1"
    from tensorserve.loadtest.mix import Mix
    from tensorserve.loadtest.run import for_server, model_user, run

    key = os.environ.get(f"{PREFIX}API_KEY", "").strip()
    user, unchecked = (
        model_user(url, key, model, model_version, file, parameters)
        if model
        else (for_server(Mix, url, key), [])
    )
    tally, took = run(user, users, seconds)
    total, operations = tally.total(took), tally.by_operation(took)
    if as_json:
        report = {
            "passed": tally.passed,
            "users": users,
            "seconds": round(took, 3),
            **asdict(total),
            "operations": {name: asdict(each) for name, each in operations.items()},
            "first_errors": tally.first_errors,
            "unchecked_outputs": unchecked,
        }
        typer.echo(json.dumps(report, indent=2))
    else:
        _print_table(operations | ({"All": total} if len(operations) != 1 else {}))
        if unchecked:
            typer.echo(f"Not checked, as they vary even without load: {', '.join(unchecked)}")
        for error in tally.first_errors.values():
            typer.echo(error)
    raise typer.Exit(not tally.passed)


def _is_http(url: str) -> bool:
    with suppress(ValueError):
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    return False


def _parameter(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise typer.BadParameter(f"{text!r} is not NAME=VALUE", param_hint="--parameter")
    with suppress(ValueError):
        return name, json.loads(value)
    return name, value


def _print_table(rows: dict[str, Summary]) -> None:
    figures = "Requests", "Right/s", "p50 (ms)", "p99 (ms)"
    table = Table(
        Column("Operation", overflow="fold"),
        *(Column(name, justify="right") for name in figures),
        "Errors",
        box=box.SIMPLE_HEAD,
        show_edge=False,
        pad_edge=False,
    )
    for name, each in rows.items():
        table.add_row(
            name,
            f"{each.requests:,}",
            f"{each.right_per_second:,.1f}",
            *("" if ms is None else f"{ms:,.2f}" for ms in (each.p50_ms, each.p99_ms)),
            ", ".join(f"{count:,} x {outcome}" for outcome, count in each.errors.items()) or "0",
        )
    Console(markup=False, emoji=False).print(table)
