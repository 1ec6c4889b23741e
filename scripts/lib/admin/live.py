# SPDX-License-Identifier: GPL-2.0
"""The library's counters: their totals, or their rates with a line for each interval."""

import itertools
import json
import time
from collections.abc import Iterator

from . import AdminError, procfs, prometheus
from .procfs import GAUGES, Counters

_STRATEGIES = {"single": "single", "multi": "multi", "mr": "mr", "signature": "sig"}
_HEADER_EVERY = 24


def _devices(only: str | None) -> dict[str, Counters]:
    devices = procfs.devices()
    if only is None:
        return devices
    alike = [name for name in devices if name.lower() == only.lower()]
    name = alike[0] if len(alike) == 1 else only
    if name not in devices:
        raise AdminError(f"there is no device {only}; there are: {', '.join(devices) or 'none'}")
    return {name: devices[name]}


def _totals(device: str | None) -> Counters:
    return procfs.totals() if device is None else _devices(device).popitem()[1]


def _samples(interval: float, device: str | None) -> Iterator[tuple[Counters, dict[str, float]]]:
    """The totals, and how fast each rose."""
    before, then = _totals(device), time.monotonic()
    while True:
        time.sleep(interval)
        totals, now = _totals(device), time.monotonic()
        rises = {name: totals[name] - before.get(name, 0) for name in totals if name not in GAUGES}
        if min(rises.values()) < 0:
            # The module was loaded anew, or the device was added anew.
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


def _print_json(device: str | None, **fields: object) -> None:
    sample = {"time": time.time(), **fields}
    if not procfs.is_older():
        sample["devices"] = _devices(device)
    print(json.dumps(sample), flush=True)


def show_metrics(device: str | None) -> None:
    print(prometheus.text(_devices(device), procfs.totals()["cache_size"]))


def show(interval: float | None, count: int | None, device: str | None, as_json: bool) -> None:
    if interval is None:
        totals = _totals(device)
        if as_json:
            _print_json(device, totals=totals)
        else:
            print("\n".join(f"{name:20}{value:20,}" for name, value in totals.items()))
        return
    for number, (totals, rates) in enumerate(itertools.islice(_samples(interval, device), count)):
        if as_json:
            _print_json(device, totals=totals, rates=rates)
            continue
        columns = _columns(totals, rates)
        if number % _HEADER_EVERY == 0:
            print(*(title.rjust(6) for title in columns))
        print(*(cell.rjust(max(len(title), 6)) for title, cell in columns.items()), flush=True)
