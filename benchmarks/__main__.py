"""Run benchmarks and write their results into results.md.

python -m benchmarks [SECTION...]
"""

import json
import sys
from functools import partial
from pathlib import Path

from benchmarks import (
    generation,
    kernels,
    large_json,
    load,
    pool_memory,
    scenarios,
    serving,
    user_models,
    waveflow,
)
from benchmarks.timing import publish
from tests.processes import ROOT

RATIOS = Path(__file__).parent / "ratios.json"
"""The latest speed-ups, so that the chart stays whole when only some sections are run."""
COMPARISONS = {
    **{name: partial(kernels.run_suite, name) for name in kernels.SUITES},
    **waveflow.COMPARISONS,
    "serving": serving.run,
    "resnet": serving.resnet,
    "generation": generation.run,
}
SCENARIOS = {
    **scenarios.SCENARIOS,
    **waveflow.SCENARIOS,
    **user_models.SCENARIOS,
    **load.SCENARIOS,
    "pool_memory": pool_memory.run,
    "large_json": large_json.run,
}


def draw_chart(ratios: dict[str, dict[str, float]]) -> None:
    from matplotlib.figure import Figure

    bars = {
        f"{section} over {rival}": ratio
        for section, each in ratios.items()
        for rival, ratio in each.items()
        if section not in kernels.SUITES or rival == kernels.BEST
    }
    figure = Figure(figsize=(9, 0.3 * len(bars) + 0.8), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(
        axes.barh(list(bars), [r - 1 for r in bars.values()], left=1),
        [f" {r:.1f}x" for r in bars.values()],
    )
    axes.set(
        xscale="log",
        xlabel="Speed-up of tensorserve",
        xlim=(0.75 * min(1, *bars.values()), 1.5 * max(bars.values())),
    )
    axes.set_xticks([0.5, 1, 2, 5], ["0.5x", "1x", "2x", "5x"])
    axes.minorticks_off()
    axes.axvline(2, color="grey", linestyle=":")
    axes.invert_yaxis()
    figure.savefig(ROOT / "docs" / "performance.png", dpi=90)


def main(sections: list[str]) -> None:
    ratios = json.loads(RATIOS.read_text()) if RATIOS.exists() else {}
    for name in sections or [*COMPARISONS, *SCENARIOS]:
        if name not in COMPARISONS:
            publish(name, SCENARIOS[name]())
            continue
        report, measured = COMPARISONS[name]()
        publish(name, report)
        ratios[name] = {rival: round(ratio, 2) for rival, ratio in measured.items()}
        RATIOS.write_text(json.dumps(ratios, indent=1) + "\n")
        draw_chart(ratios)


if __name__ == "__main__":
    main(sys.argv[1:])
