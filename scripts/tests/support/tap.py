# SPDX-License-Identifier: GPL-2.0
"""Named checks for the tests that are written in Python."""

import subprocess
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

_results: list[bool] = []


def check(name: str, test: Callable[..., object], *arguments: object) -> bool:
    try:
        test(*arguments)
        _results.append(True)
    except Exception:
        print(traceback.format_exc())
        _results.append(False)
    print("ok" if _results[-1] else "not ok", name, flush=True)
    return _results[-1]


def finish() -> NoReturn:
    print(f"1..{len(_results)}")
    sys.exit(not all(_results))


def expect(actual: object, expected: object) -> None:
    assert actual == expected, f"{actual!r:.300} is not {expected!r:.300}"


def run(*argv: str | Path) -> tuple[int, str]:
    done = subprocess.run(argv, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    return done.returncode, done.stdout


def succeeds(*argv: str | Path) -> str:
    status, output = run(*argv)
    assert status == 0, output
    return output
