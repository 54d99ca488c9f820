"""Memory figures, and environments for programs that cannot share this one."""

import re
import subprocess
from pathlib import Path

ENVIRONMENTS = Path(__file__).parent.parent / ".peers"


def peak_megabytes(pid: int | str = "self") -> float:
    """The most resident memory that a process has had. Linux only."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1000


def environment(name: str, *requirements: str, python: str = "3.11") -> Path:
    """Install packages into an environment of their own, and give its Python."""
    folder = ENVIRONMENTS / name
    subprocess.run(["uv", "venv", "-q", "--allow-existing", "-p", python, folder], check=True)
    interpreter = folder / "bin" / "python"
    subprocess.run(["uv", "pip", "install", "-q", "-p", interpreter, *requirements], check=True)
    return interpreter
