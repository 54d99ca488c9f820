"""Real exports, made in an environment of their own, since Optimum pins old libraries."""

import os
import subprocess

from tests.processes import ROOT, environment

_REQUIREMENTS = "optimum-onnx[onnxruntime]==0.1.0", "transformers==4.57.6", "torch==2.13.*"


def optimum_python(*more):
    # uv does not read pip's setting, through which a machine may offer PyTorch's CPU build.
    links = [f"--find-links={each}" for each in os.environ.get("PIP_FIND_LINKS", "").split()]
    return environment("optimum", *_REQUIREMENTS, *more, *links)


def export(repository, *names):
    """Each model's folder also gets Transformers' answers, in expected.json."""
    script = ROOT / "tests" / "extended" / "export_text_models.py"
    subprocess.run([optimum_python(), "-W", "ignore", script, repository, *names], check=True)
