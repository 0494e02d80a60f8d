"""Writes the figures and charts of docs/benchmark.md from the saved results."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

import click

from bench import charts
from bench.model import Scene
from bench.results import Result, figures_table, tally, targets_table


def _scene_section(scene: Scene, result: Result) -> str:
    rounds = "one round" if result.rounds == 1 else f"{result.rounds} rounds"
    return f"### {scene.title}\n\n`{scene.name}`, {rounds}.\n\n{figures_table(scene, result)}"


def _replace(page: str, name: str, text: str) -> str:
    pattern = rf"(<!-- {name}: .*? -->\n).*?(<!-- end of {name} -->)"
    page, found = re.subn(pattern, lambda m: f"{m[1]}\n{text}\n\n{m[2]}", page, flags=re.DOTALL)
    if not found:
        raise click.ClickException(f"the page has lost the comments that mark its {name}")
    return page


def publish(results: Sequence[tuple[Scene, Result]], page: Path) -> None:
    """Rewrite the marked parts of `page`, and the charts beside it."""
    if not results:
        raise click.ClickException("there are no saved results: run the benchmark first")
    if scaled := [scene.name for scene, result in results if result.scale != 1]:
        raise click.ClickException(f"run again without --scale first: {', '.join(scaled)}")
    machines = "; ".join(dict.fromkeys(result.machine for _, result in results))
    summary = f"Measured on {machines}. {tally(results)}\n\n{targets_table(results)}"
    text = _replace(page.read_text(encoding="utf-8"), "targets", summary)
    text = _replace(text, "figures", "\n\n".join(_scene_section(*pair) for pair in results))
    page.write_text(text, encoding="utf-8")
    charts.draw({scene.name: result for scene, result in results}, page.parent)
