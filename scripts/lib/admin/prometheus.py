# SPDX-License-Identifier: GPL-2.0
"""The counters in Prometheus's text format."""

from collections import defaultdict

from .procfs import GAUGES, Counters

_HELP = {
    "contexts": "Contexts that were initialised, by how they move their bytes.",
    "bytes": "The bytes of those contexts.",
    "errors": "Init and post calls that failed, by cause.",
    "iova_mappings": "bvec arrays that an IOMMU mapped to one range.",
    "iova_fallbacks": "bvec arrays that stayed several ranges behind an IOMMU.",
    "mr_fallbacks": "READs that an MR would speed up, and that used SGEs.",
    "pool_gets": "MRs taken from a pool directly, and not by a context.",
    "pool_empty": "Times that a pool was found empty.",
    "connections_failed": "Connections that were ended since a transfer could not be made.",
    "mrs_in_use": "MRs that are out of their pools.",
    "mrs_held": "MRs of the pools that grow, in use or not.",
    "mrs_grown": "MRs that were allocated because a transfer needed them.",
    "mrs_returned": "MRs that were freed while their QP still existed.",
    "mrs_refused": "MRs that a pool could not add.",
    "qp_mrs_peak": "The most MRs that any one QP has had in use at once.",
    "cache_size_bytes": "Memory of destroyed contexts that is kept for reuse.",
}


def _family(counter: str) -> tuple[str, dict[str, str]]:
    """Counters that are worth adding up share a metric, and differ in a label."""
    first, _, rest = counter.partition("_")
    if rest in ("contexts", "bytes"):
        return rest, {"strategy": first}
    return (first, {"cause": rest}) if first == "errors" else (counter, {})


def _labels(labels: dict[str, str]) -> str:
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n"})
    pairs = (f'{name}="{value.translate(escapes)}"' for name, value in labels.items())
    return f"{{{','.join(pairs)}}}"


def text(devices: dict[str, Counters], cache_size: int) -> str:
    """It has no sums, which a query that adds up the devices would count twice."""
    samples: dict[str, list[str]] = defaultdict(list)
    for device, counters in devices.items():
        for counter, value in counters.items():
            family, labels = _family(counter)
            samples[family].append(f"{_labels({'device': device} | labels)} {value}")
    samples["cache_size_bytes"].append(f" {cache_size}")

    lines = []
    for family, values in samples.items():
        is_gauge = family.removesuffix("_bytes") in GAUGES
        name = f"rdma_rw_{family}{'' if is_gauge else '_total'}"
        lines.append(f"# HELP {name} {_HELP.get(family, f'The counter {family}.')}")
        lines.append(f"# TYPE {name} {'gauge' if is_gauge else 'counter'}")
        lines += [f"{name}{value}" for value in values]
    return "\n".join(lines)
