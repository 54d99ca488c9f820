import subprocess
import sys
from pathlib import Path

import pytest

from tests.processes import running_server

pytestmark = pytest.mark.extended
CHECKS = (
    "not_a_server_error,status_code_conformance,"
    "content_type_conformance,response_schema_conformance"
)


def test_schemathesis_finds_no_fault(tmp_path):
    with running_server() as server:
        command = [
            Path(sys.executable).with_name("schemathesis"),
            "run",
            f"{server.url}/openapi.json",
        ]
        options = [
            "--checks",
            CHECKS,
            "--max-examples",
            "25",
            "--seed",
            "1",
            "--phases",
            "examples,coverage,fuzzing",
        ]
        result = subprocess.run(
            [*command, *options, "--suppress-health-check", "all"],
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stdout[-6000:]
        assert "Traceback" not in server.log
