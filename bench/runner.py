"""Plays a scene: its rounds, with the contenders interleaved."""

from __future__ import annotations

import os
import platform
import random
import re
import time
from collections.abc import Collection, Sequence
from pathlib import Path

import click
import psutil

from bench.lab import Lab
from bench.model import Scene
from bench.results import Result, number


def describe_machine(lab: Lab) -> str:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return (
        f"{os.cpu_count()} cores ({model[1] if model else platform.machine()}), "
        f"{psutil.virtual_memory().total / 2**30:.0f} GB, {platform.system()}, "
        f"PostgreSQL {lab.value('SHOW server_version').split()[0]}"
    )


def _stolen_since(before: Sequence[float]) -> float:
    """The share of CPU time that a virtual machine's host has kept for others."""
    now = psutil.cpu_times()
    stolen = getattr(now, "steal", 0.0) - getattr(before, "steal", 0.0)
    return stolen / max(sum(now) - sum(before), 1e-9)


def play(lab: Lab, scene: Scene, rounds: int, only: Collection[str], path: Path) -> Result:
    """Measure, and save after each round. `only` names the contenders, or is empty for all."""
    result = Result(describe_machine(lab), lab.scale, lab.window)
    for round_number in range(1, rounds + 1):
        lab.admin.execute("CHECKPOINT")
        trials = [t for t in scene.trials(lab) if t.baseline or not only or t.contender in only]
        samples = {}
        # Another order in each round, so that no contender always follows the same one.
        for index in random.Random(round_number).sample(range(len(trials)), len(trials)):
            trial, started = trials[index], time.monotonic()
            before = psutil.cpu_times()
            figures = trial.measure() | {"stolen": _stolen_since(before)}
            label = f"{scene.name} {round_number} {trial.variant} {trial.contender}"
            lab.clear(re.sub(r"\W+", "-", label))
            names = {"round": round_number, "variant": trial.variant, "contender": trial.contender}
            samples[index] = names | figures
            shown = (
                f"{k}={number(figures[k])}" for k in scene.columns if figures.get(k) is not None
            )
            click.echo(f"{label}: {' '.join(shown)} [{time.monotonic() - started:.1f} s]", err=True)
        result.samples += [samples[index] for index in sorted(samples)]
        if result.samples:
            result.save(path)
    return result
