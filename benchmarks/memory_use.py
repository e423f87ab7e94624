"""Reads this process's resident set size from Linux's /proc."""

import re
from pathlib import Path


def read_resident_mib(field: str) -> float:
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def reset_peak_memory() -> float:
    """Reset the peak, to exclude data loading. Return the current resident size in MiB."""
    Path("/proc/self/clear_refs").write_text("5")
    return read_resident_mib("VmRSS")
