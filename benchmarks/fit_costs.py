"""Measure this machine, and print the constants of `kernels/runtime/costs` that fit it best.

python -m benchmarks.fit_costs [--samples] [FAMILY...]

Each family's constants are varied inside the kernels' own formulas, until those match the times of
half of its samples. The other half shows whether the fit is any better. Nothing is written: adopt
a value only if the benchmarks of the kernels gain by it.
"""

import argparse
import importlib
import pkgutil
from types import ModuleType
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

from benchmarks.cost_samples import FAMILIES, Sample, nanoseconds
from benchmarks.timing import table
from tensorserve.kernels.runtime import costs

PRIOR_WEIGHT = 0.1
"""Holds a constant near its current value where the samples say little about it."""
LEAST_NANOSECONDS = 500
"""Below this, a difference of two times is noise."""


class Constant(NamedTuple):
    module: ModuleType
    name: str
    current: object
    is_fitted: bool

    @property
    def label(self) -> str:
        return f"{self.module.__name__.rpartition('.')[2]}.{self.name}"

    def set(self, value: float) -> None:
        setattr(self.module, self.name, value)


def constants() -> list[Constant]:
    inner = pkgutil.iter_modules(costs.__path__, f"{costs.__name__}.")
    return [
        Constant(module, name, getattr(module, name), kind == costs.Fitted)
        for module in [costs, *[importlib.import_module(each.name) for each in inner]]
        for name, kind in module.__annotations__.items()
        if name.isupper()
    ]


def estimates(samples: list[Sample], varied: list[Constant], values) -> np.ndarray:
    for constant, value in zip(varied, values, strict=True):
        constant.set(float(value))
    try:
        return np.array([max(sample.estimate(), 1) for sample in samples])
    finally:
        for constant in varied:
            constant.set(constant.current)


def measure(sample: Sample) -> float:
    spare = nanoseconds(sample.baseline) if sample.baseline else 0
    return max(nanoseconds(sample.run, sample.pause) - spare, LEAST_NANOSECONDS)


def fit(samples: list[Sample], times: np.ndarray, varied: list[Constant]) -> np.ndarray:
    """In logarithms, since it is ratios that decide between lowerings."""
    current = np.array([constant.current for constant in varied])

    def misfit(changes: np.ndarray) -> np.ndarray:
        errors = np.log(estimates(samples, varied, current * np.exp(changes)) / times)
        return np.concatenate([errors, PRIOR_WEIGHT * changes])

    return current * np.exp(least_squares(misfit, np.zeros(len(varied)), ftol=1e-3).x)


def typical_factor(estimated: np.ndarray, times: np.ndarray) -> float:
    """By which an estimate is off, beyond what a uniformly faster machine would explain."""
    return float(np.exp(np.log(estimated / times).std()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", help=", ".join(each.__name__ for each in FAMILIES))
    parser.add_argument("--samples", action="store_true", help="also list every measurement")
    options = parser.parse_args()

    known, fitted, qualities = constants(), {}, []
    waiting = [constant for constant in known if constant.is_fitted]
    for family in FAMILIES:
        samples = list(family())
        before = estimates(samples, [], [])
        varied = [c for c in waiting if any(estimates(samples, [c], [2 * c.current]) != before)]
        waiting = [constant for constant in waiting if constant not in varied]
        if not varied or family.__name__ not in (options.families or [family.__name__]):
            continue
        # Two sweeps, so that a slow moment of the machine spoils no sample.
        times = np.minimum(*[[measure(sample) for sample in samples] for _ in range(2)])
        trained = np.random.default_rng(0).permutation(len(samples)) % 2 == 0
        half = fit(
            [s for s, kept in zip(samples, trained, strict=True) if kept], times[trained], varied
        )
        errors = [
            typical_factor(each[~trained], times[~trained])
            for each in (before, estimates(samples, varied, half))
        ]
        qualities.append([family.__name__, len(samples), *errors])
        fitted |= zip(varied, fit(samples, times, varied).tolist(), strict=True)
        if options.samples:
            rows = zip([sample.label for sample in samples], before / 1e3, times / 1e3, strict=True)
            print(table([family.__name__, "Estimated µs", "Measured µs"], rows))

    rows = [[c.label, float(c.current), value, value / c.current] for c, value in fitted.items()]
    print(table(["Constant", "Current", "Fitted", "Ratio"], rows))
    print(table(["Family", "Samples", "Held-out error, current", "Fitted"], qualities))
    if waiting:
        print(f"No sample measures: {', '.join(constant.label for constant in waiting)}\n")
    chosen = [[constant.label, constant.current] for constant in known if not constant.is_fitted]
    print(table(["Threshold: chosen, not fitted", "Value"], chosen))


if __name__ == "__main__":
    main()
