"""Runs `samebits diff --json` on each pair, as a user would, and compares with the targets.

A fault has passed if diff exits with 0. It is located if the first finding that diff calls a fault
names one of the tensors or nodes in the fault's `place`, and named if that finding also has one of
its `causes`. Any other proved fault is proved wrongly. The shares are of the faults that move an
output. The memory limit applies to the sum over diff's processes.
"""

import argparse
import json
import sys
from collections import Counter
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

from .measure import Usage, measure

MB = 1_000_000
LEAST_HEALTHY, MOST_INCONCLUSIVE = 80, 2
LEAST_FAULTS, LOCATED, NAMED = 60, 0.95, 0.85
CPU_SECONDS, TIMED_BELOW = 30, 30 * MB


@dataclass(frozen=True)
class Result:
    name: str
    pair: dict  # pair.json
    report: dict  # empty if diff printed no JSON
    usage: Usage
    file_bytes: int

    @property
    def verdict(self):
        return self.report.get("verdict", f"error ({self.usage.status})")

    @property
    def fault(self):
        return self.pair.get("fault")

    @property
    def findings(self):
        return [finding for finding in self.report.get("findings", []) if finding["fault"]]

    @property
    def memory_limit(self):
        return 5 * self.file_bytes + 300 * MB

    def in_place(self, finding):
        names = {finding.get("b_tensor"), *(finding.get("b_layer") or "").split(", ")}
        return any(name in names for name in self.fault["place"])

    def is_right(self, finding):
        return self.in_place(finding) and finding["cause"] in self.fault["causes"]

    @property
    def misses(self):
        checks = {
            "slow": self.file_bytes < TIMED_BELOW and self.usage.cpu_seconds > CPU_SECONDS,
            "memory": self.usage.total_bytes > self.memory_limit,
        }
        if not self.fault:
            checks["inconclusive"] = self.verdict == "inconclusive"
            checks["false alarm"] = self.usage.status != 0 and not checks["inconclusive"]
        else:
            checks["proved wrongly"] = any(
                finding["proved"] and not self.is_right(finding) for finding in self.findings
            )
        if self.fault and self.fault["moves_output"]:
            checks["passed"] = self.usage.status == 0
            checks["not located"] = not any(map(self.in_place, self.findings[:1]))
            checks["not named"] = not any(map(self.is_right, self.findings[:1]))
        return [miss for miss, happened in checks.items() if happened]

    def __str__(self):
        cause = self.findings[0]["cause"] if self.findings else ""
        memory = (self.usage.largest_bytes, self.usage.total_bytes, self.memory_limit)
        largest, total, limit = (size // MB for size in memory)
        return (
            f"{self.name:46} {self.verdict:12} {cause:16} {self.usage.cpu_seconds:5.1f} s"
            f" {total:5} of {limit} MB (largest {largest})  {', '.join(self.misses)}"
        )


def run_diff(place, reports, arguments):
    pair = json.loads((place / "pair.json").read_text())
    command = [sys.executable, "-m", "samebits", "diff", pair["a"], pair["b"], *pair["arguments"]]
    if arguments.with_input and "--input" not in command:
        command += ["--input", "input.npz"]
    reports.mkdir(parents=True, exist_ok=True)
    with (reports / "report.json").open("w") as out, (reports / "stderr.txt").open("w") as errors:
        usage = measure(
            [*command, "--json"], arguments.timeout, cwd=place, stdout=out, stderr=errors
        )
    (reports / "usage.json").write_text(json.dumps(vars(usage)))


def read_result(place, reports):
    if not (reports / "usage.json").exists():
        return None
    pair = json.loads((place / "pair.json").read_text())
    try:
        report = json.loads((reports / "report.json").read_text())
    except json.JSONDecodeError:
        report = {}
    usage = Usage(**json.loads((reports / "usage.json").read_text()))
    size = max((place / pair[side]).stat().st_size for side in "ab")
    return Result(place.name, pair, report, usage, size)


def targets(results, complete):
    """Rows of what is measured, the figure, the target and whether it is met."""
    count = Counter(miss for result in results for miss in result.misses)
    healthy = [result for result in results if not result.fault]
    moving = [result for result in results if result.fault and result.fault["moves_output"]]

    def at_most(label, miss, most=0):
        return label, count[miss], f"at most {most}", count[miss] <= most

    def at_least(label, group, least):
        return label, len(group), f"at least {least}", len(group) >= least or not complete

    def share(label, miss, least):
        part = 1 - count[miss] / len(moving)
        return label, f"{len(moving) - count[miss]} ({part:.0%})", f"{least:.0%}", part >= least

    if healthy:
        yield at_least("Healthy pairs", healthy, LEAST_HEALTHY)
        yield at_most("Diverged or refused", "false alarm")
        yield at_most("Inconclusive", "inconclusive", MOST_INCONCLUSIVE)
    if moving:
        yield at_least("Faults that move an output", moving, LEAST_FAULTS)
        yield at_most("Passed", "passed")
        yield share("Located", "not located", LOCATED)
        yield share("Named", "not named", NAMED)
    if len(healthy) < len(results):
        yield at_most("Proved wrongly", "proved wrongly")
    yield at_most(f"Under {TIMED_BELOW // MB} MB and over {CPU_SECONDS} s of CPU", "slow")
    yield at_most("Memory over 5× the larger file plus 300 MB", "memory")


def summary(results, rows):
    lines = ["| | Figure | Target | |", "|---|--:|--:|---|"]
    for label, figure, target, met in rows:
        lines.append(f"| {label} | {figure} | {target} | {'' if met else 'missed'} |")
    verdicts = Counter(result.verdict for result in results).most_common()
    slowest = max(results, key=lambda result: result.usage.cpu_seconds)
    fullest = max(results, key=lambda result: result.usage.total_bytes / result.memory_limit)
    lines += [
        "",
        f"Verdicts: {', '.join(f'{count} {verdict}' for verdict, count in verdicts)}.",
        f"CPU: {sum(result.usage.cpu_seconds for result in results):.0f} s in all, and at most"
        f" {slowest.usage.cpu_seconds:.1f} s (`{slowest.name}`).",
        f"Memory: at most {fullest.usage.total_bytes / fullest.memory_limit:.0%} of the limit"
        f" (`{fullest.name}`).",
        "",
        *(f"- `{result.name}`: {', '.join(result.misses)}" for result in results if result.misses),
    ]
    return "\n".join(lines) + "\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", help="such as 'mnist.*' or 'healthy/*'")
    parser.add_argument("--folder", type=Path, default="build/pairs")
    parser.add_argument("--reports", type=Path, help="by default, `reports` in the folder")
    parser.add_argument(
        "--run",
        choices=["all", "failed", "new"],
        default="all",
        help="`failed` runs those that missed last time or have no report; `new` only the latter",
    )
    parser.add_argument("--with-input", action="store_true", help="give diff a realistic input")
    parser.add_argument("--timeout", type=float, default=300, help="seconds for each pair")
    arguments = parser.parse_args()
    all_reports = arguments.reports or arguments.folder / "reports"

    results = []
    for record in sorted(arguments.folder.glob("*/*/pair.json")):
        place = record.parent
        name = place.relative_to(arguments.folder)
        if any(fnmatch(place.name, p) or name.match(p) for p in arguments.patterns or ["*"]):
            last = read_result(place, all_reports / name)
            if not last or arguments.run == "all" or (arguments.run == "failed" and last.misses):
                run_diff(place, all_reports / name, arguments)
            results.append(read_result(place, all_reports / name))
            print(results[-1], flush=True)
    if not results:
        parser.error(f"no pair in {arguments.folder} matches")

    rows = list(targets(results, complete=not arguments.patterns))
    text = summary(results, rows)
    (all_reports / "summary.md").write_text(text)
    print("\n" + text, end="")
    return 0 if all(met for *_, met in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
