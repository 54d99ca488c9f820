"""Finds the packages; everything else is in pyproject.toml."""

from setuptools import find_packages, setup

# The three source folders install under one name: `kernels`, `app` and `models` are
# names that other packages and users' own code already have.
FOLDERS = {"tensorserve": "app", "tensorserve.kernels": "kernels", "tensorserve.models": "models"}

inner = [f"{name}.{each}" for name, folder in FOLDERS.items() for each in find_packages(folder)]
setup(package_dir=FOLDERS, packages=[*FOLDERS, *inner])
