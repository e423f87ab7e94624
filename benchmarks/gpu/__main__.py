"""Times trsolver against tuned AdamW and Muon on a GPU. The same command resumes a run.

python -m benchmarks.gpu --data DIRECTORY --out DIRECTORY

Construction, warm-up steps and graph capture count toward every optimizer's time.
With another --label, the peers' results in --out are reused and only the solver runs.
"""

import argparse
import multiprocessing
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from benchmarks.gpu import step_times
from benchmarks.gpu.experiment import open_step_store, run_workload
from benchmarks.gpu.workloads import LARGE_GPT, SPECS
from benchmarks.time_to_target import report
from benchmarks.time_to_target.experiment import TUNED_PEERS

NAMES = [*SPECS, LARGE_GPT]


def format_step_times(options: argparse.Namespace) -> str:
    columns = {name: open_step_store(name, options).read_entries() for name in options.workloads}
    rows = [["Step at AdamW's batch size", *(f"`{name}`" for name in columns)]]
    cell_format = "{milliseconds:.2f} ms, {mib:.0f} MiB (batch {batch_size})"
    for key in [*step_times.PEER_MEASUREMENTS, options.label]:
        entries = [column.get(key) for column in columns.values()]
        rows.append([key, *(cell_format.format(**e) if e else report.MISSING for e in entries)])
    return report.format_table(rows)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, required=True)
    add("--out", type=Path, default=Path("results/gpu"))
    add("--workloads", nargs="+", choices=NAMES, default=NAMES)
    add("--seeds", nargs="+", type=int, default=[1, 2, 3], help="tuning uses seed 0")
    add("--label", default="trsolver", help="the key of the solver's results")
    add("--timeout", type=int, default=180, help="seconds for one workload")
    add("--device", choices=["cuda", "cpu"], default="cuda")
    add("--smoke", action="store_true", help="tiny sizes, to test the logic")
    options = parser.parse_args()
    if options.label in TUNED_PEERS:
        parser.error(f"--label {options.label} is the name of a peer")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("CUDA is not available. To test the logic, pass --device cpu --smoke")
    if options.smoke:
        options.out /= "smoke"
    return options


def main() -> None:
    options, summaries, text = parse_options(), [], ""
    options.out.mkdir(parents=True, exist_ok=True)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch"])  # this import does not initialize CUDA
    for name in options.workloads:
        start = time.perf_counter()
        # A CUDA error leaves its process unusable, so each workload has its own.
        with ProcessPoolExecutor(1, context) as pool:
            try:
                if summary := pool.submit(run_workload, name, options).result():
                    summaries.append(summary)
            except Exception:
                print(f"{name} failed or timed out:\n{traceback.format_exc()}", flush=True)
        print(f"{name} took {time.perf_counter() - start:.0f} s", flush=True)
        tables = [report.format_report(summaries)] if summaries else []
        text = "\n\n".join([*tables, format_step_times(options)])
        (options.out / f"{options.label}.md").write_text(text + "\n")
    print(f"\n{text}")


if __name__ == "__main__":
    main()
