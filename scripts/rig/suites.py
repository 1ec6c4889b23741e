# SPDX-License-Identifier: GPL-2.0
"""Finds the tests in scripts/tests and reads their results.

A test is an executable SUITE/NAME, with no suffix. `make test ONLY=` takes either name. Its header
says how to run it:

    # run: OPTIONS [-- ARGS] once per guest to boot, with scripts/vm's options; or `host`
    # run-all: ...           the same, but too slow for `make test`; `make test-all` runs it
    # run-kernels: ...       the same, for `make test-kernels`, which puts each name for KERNEL
    # turn: N                its runs may share a guest with those of others, lowest N first
    # kunit: MODULE PATH...  MODULE must report every KUnit test in the sources at PATH, but for
                             those at a !PATH, which another script runs

Without a `kunit` line it prints `ok NAME` or `not ok NAME` for each check, and `1..N` last.
"""

import argparse
import importlib
import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from . import guest
from .cache import CHECKOUT
from .progress import RigError

TESTS = CHECKOUT / "scripts/tests"
# A stall is longer than any test's own patience, so that the test can say what it waited for.
_LIMITS = ["--timeout", "1800", "--stall", "300"]


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool
    detail: str = ""


@dataclass(frozen=True)
class Job:
    script: Path
    run: str
    kunit: tuple[str, ...]
    other_kernel: str | None = None
    slow: bool = False
    turn: int | None = None

    @property
    def suite(self) -> str:
        return self.script.parent.name

    @property
    def command(self) -> list[str]:
        return [str(self.script), *shlex.split(f"{self.run} ".partition(" -- ")[2])]

    @property
    def options(self) -> argparse.Namespace | None:
        """The guest's options; None for a test that runs on the host."""
        flags = shlex.split(f"{self.run} ".partition(" -- ")[0])
        return None if flags == ["host"] else guest.parse([*_LIMITS, *flags])


def jobs(other_kernels: Sequence[str] = ()) -> Iterator[Job]:
    """The usual ones, or else those that are for other kernels."""
    if strays := [path for path in TESTS.iterdir() if path.is_file()]:
        raise RigError(f"{strays[0]} belongs in the folder of a suite")
    for script in sorted(path for path in TESTS.glob("*/*") if path.is_file() and not path.suffix):
        text = script.read_text()
        runs, slow_runs, kernel_runs, kunit, turn = (
            re.findall(rf"^# {key}: (.+)$", text, re.MULTILINE)
            for key in ("run", "run-all", "run-kernels", "kunit", "turn")
        )
        if not runs + slow_runs + kernel_runs:
            raise RigError(f"{script} needs at least one `# run:` line")
        wanted: list[tuple[str, str | None]] = [
            (run.replace("KERNEL", name), name) for name in other_kernels for run in kernel_runs
        ]
        for run, name in wanted if other_kernels else [(run, None) for run in runs + slow_runs]:
            slow = not name and run not in runs
            yield Job(script, run, tuple(kunit), name, slow, *map(int, turn))


def batches(selected: Sequence[Job]) -> list[list[Job]]:
    """Puts together the jobs that take turns in one guest."""
    found: dict[object, list[Job]] = {}
    for job in sorted(selected, key=lambda job: job.turn or 0):
        options = job.options
        # That option only decides what is built. A script may have a slow run and a usual one.
        ours = {"smb_direct": None, "slow": job.slow}
        kind = str(vars(options) | ours) if options and job.turn else job
        found.setdefault(kind, []).append(job)
    return list(found.values())


def tap_checks(output: str, cut_short: bool = False) -> list[Check]:
    """If the guest was `cut_short`, that is the failure, and the missing end is none."""
    checks = []
    detail: list[str] = []
    plan = None
    for line in output.splitlines():
        if result := re.fullmatch(r"(not )?ok (.+)", line):
            checks.append(Check(result[2], not result[1], "\n".join(detail)))
            detail = []
        elif re.fullmatch(r"1\.\.\d+", line):
            plan = int(line[3:])
        else:
            detail.append(line)
    if not cut_short and (not checks or plan != len(checks)):
        checks.append(Check("ran to its end", False, "\n".join(detail)))
    return checks


def _declared_tests(paths: Sequence[str]) -> Iterator[str]:
    excepted = [CHECKOUT / path[1:] for path in paths if path.startswith("!")]
    for path in (CHECKOUT / path for path in paths if not path.startswith("!")):
        for source in sorted(path.rglob("*.rs")) if path.is_dir() else [path]:
            if any(map(source.is_relative_to, excepted)):
                continue
            suite = ""
            pattern = r"#\[kunit_tests\((\w+)\)\]|#\[test\]\s+(?:#\[.*\s+)*fn (\w+)"
            for found in re.finditer(pattern, source.read_text()):
                suite = found[1] or suite
                if found[2]:
                    yield f"{suite}.{found[2]}"


def interrupted_kunit_checks(declarations: Sequence[str], console: str) -> list[Check]:
    """The results that reached the console. The test after the last of them was running."""
    declared = [name for each in declarations for name in _declared_tests(each.split()[1:])]
    checks: list[Check] = []
    suite = ""
    log: list[str] = []
    for line in console.splitlines():
        result = re.search(r"\] +(not )?ok \d+ (\w+)( # SKIP)?", line)
        if started := re.search(r"# Subtest: (\w+)", line):
            suite, log = started[1], []
        elif result and f"{suite}.{result[2]}" in declared:
            checks.append(
                Check(f"{suite}.{result[2]}", not (result[1] or result[3]), "\n".join(log))
            )
            log = []
        else:
            log.append(line)
    reported = {check.name for check in checks}
    left = [name for name in declared if name.startswith(f"{suite}.") and name not in reported]
    return checks + [Check(name, False, "the guest ended in this test") for name in left[:1]]


def kunit_checks(declaration: str, results: Path, kernel_source: Path) -> list[Check]:
    """Compares a module's KTAP with its sources, so that a test cannot vanish or skip."""
    module, *paths = declaration.split()
    sys.path.append(str(kernel_source / "tools/testing/kunit"))
    parser = importlib.import_module("kunit_parser")
    silent = importlib.import_module("kunit_printer").Printer(print=False)

    ktap = results / f"{module}.ktap"
    lines = ktap.read_text(errors="replace").splitlines() if ktap.exists() else []
    checks = [
        Check(f"{suite.name}.{case.name}", case.status.name == "SUCCESS", "\n".join(case.log))
        for suite in parser.parse_run_tests(lines, silent).subtests
        for case in suite.subtests
    ]
    reported = {check.name for check in checks}
    declared = list(_declared_tests(paths))
    checks += [Check(name, False, "did not run") for name in declared if name not in reported]
    return checks if declared else [Check(f"{module} declares tests", False)]
