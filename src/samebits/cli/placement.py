"""Showing what the gpu back end runs where, and where its time goes."""

from __future__ import annotations

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from samebits.backends.executable import Recipe
from samebits.cli import display
from samebits.progress import activity

if TYPE_CHECKING:
    from samebits.backends.gpu import GpuTimes

_MAX_OPERATORS, _NAME_WIDTH = 4, 32


def placement_report(recipe: Recipe) -> dict[str, Any]:
    from samebits.backends.gpu import Placement

    with activity("probing the device"):
        placed = Placement(recipe)
    return {
        "device": placed.device.name,
        "driver": placed.device.driver,
        "is_gpu": placed.device.is_gpu,
        "lacks": placed.device.lacks,
        "parts": [asdict(part) for part in placed.partitions],
    }


def show_placement(report: dict[str, Any]) -> None:
    kind = "" if report["is_gpu"] else ", which is not a GPU"
    display.say(f"\ndevice: {report['device']} (driver {report['driver']}){kind}")
    if report["lacks"]:
        display.say(f"lacks: {', '.join(report['lacks'])}")
    display.table(
        ["on", ">kernels", ">to gpu", ">from gpu", "first layer", "operators", "why"],
        (
            [
                part["where"],
                part["kernels"],
                display.size(part["bytes_to_device"]),
                display.size(part["bytes_from_device"]),
                "".join(part["layers"][:1])[:_NAME_WIDTH],
                " ".join(part["operators"][:_MAX_OPERATORS])
                + " ..." * (len(part["operators"]) > _MAX_OPERATORS),
                part["reason"],
            ]
            for part in report["parts"]
        ),
    )


def show_times(times: GpuTimes) -> None:
    shares = {name: seconds for name, seconds in asdict(times).items() if seconds or name != "cpu"}
    display.say(
        ", ".join(f"{name} {display.duration(seconds)}" for name, seconds in shares.items())
    )
