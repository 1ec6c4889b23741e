# SPDX-License-Identifier: GPL-2.0
"""The library's counters as rates, a line for each interval."""

import itertools
import json
import time
from collections.abc import Iterator
from pathlib import Path

from . import AdminError

_STATS = Path("/sys/kernel/debug/rdma_rw_rs/stats")
_GAUGES = ("mrs_in_use", "mrs_held", "qp_mrs_peak", "cache_size")
_STRATEGIES = {"single": "single", "multi": "multi", "mr": "mr", "signature": "sig"}
_HEADER_EVERY = 24
LIFETIME = (
    "The counters go with the library, which `modprobe -r` of its last consumer unloads too;"
    " `rmmod` leaves it."
)

Counters = dict[str, int]


def _read() -> Counters:
    try:
        return {name: int(value) for name, value in map(str.split, _STATS.read_text().splitlines())}
    except PermissionError:
        raise AdminError(f"only root may read {_STATS}") from None
    except OSError as error:
        cause = "is rdma_rw_rs.ko loaded, and debugfs mounted?"
        raise AdminError(f"{_STATS}: {error.strerror}; {cause} {LIFETIME}") from None


def _samples(interval: float) -> Iterator[tuple[Counters, dict[str, float]]]:
    """The totals, and how fast each rose."""
    before, then = _read(), time.monotonic()
    while True:
        time.sleep(interval)
        totals, now = _read(), time.monotonic()
        rises = {name: totals[name] - before.get(name, 0) for name in totals if name not in _GAUGES}
        if min(rises.values()) < 0:
            # The module was loaded anew.
            rises = {name: totals[name] for name in rises}
        yield totals, {name: rise / (now - then) for name, rise in rises.items()}
        before, then = totals, now


def _columns(totals: Counters, rates: dict[str, float]) -> dict[str, str]:
    def rate(prefix: str = "", suffix: str = "") -> float:
        return sum(v for k, v in rates.items() if k.startswith(prefix) and k.endswith(suffix))

    return {
        **{f"{title}/s": f"{rates[f'{name}_contexts']:.0f}" for name, title in _STRATEGIES.items()},
        "MiB/s": f"{rate(suffix='_bytes') / (1 << 20):.1f}",
        "gets/s": f"{rates['pool_gets']:.0f}",
        "fallbk/s": f"{rate(suffix='_fallbacks'):.1f}",
        "empty/s": f"{rates['pool_empty']:.1f}",
        "err/s": f"{rate('errors_'):.1f}",
        "MRs": str(totals["mrs_in_use"]),
        "QPpeak": str(totals["qp_mrs_peak"]),
        "held": str(totals["mrs_held"]),
        "grow/s": f"{rates['mrs_grown']:.1f}",
        "ret/s": f"{rates['mrs_returned']:.1f}",
        "refus/s": f"{rates['mrs_refused']:.1f}",
    }


def show(interval: float | None, count: int | None, as_json: bool) -> None:
    if interval is None:
        totals = _read()
        lines = (f"{name:20}{value:20,}" for name, value in totals.items())
        print(json.dumps({"time": time.time(), "totals": totals}) if as_json else "\n".join(lines))
        return
    for number, (totals, rates) in enumerate(itertools.islice(_samples(interval), count)):
        if as_json:
            print(json.dumps({"time": time.time(), "totals": totals, "rates": rates}), flush=True)
            continue
        columns = _columns(totals, rates)
        if number % _HEADER_EVERY == 0:
            print(*(title.rjust(6) for title in columns))
        print(*(cell.rjust(max(len(title), 6)) for title, cell in columns.items()), flush=True)
