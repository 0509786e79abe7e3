"""Measures drainer against its targets. A miss is reported; only a section that breaks fails the run."""

import argparse
import json
import signal
import sys
import time
import traceback
from pathlib import Path

from tests.bench import compare, report
from tests.bench.report import SECTIONS
from tests.bench.section import Data
from tests.rig import config
from tests.rig.cluster import Cluster
from tests.rig.figures import progress
from tests.rig.lock import cluster_lock

DOCS = config.REPO / "docs"


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"{', '.join(SECTIONS)}; default all")
    size = parser.add_mutually_exclusive_group()
    size.add_argument("--quick", action="store_true", help="small sizes, to see that the benchmark works")
    size.add_argument("--write-docs", action="store_true", help="put these sections' figures in the docs")
    parser.add_argument(
        "--output", type=Path, default=config.CACHE / "bench", help="for the JSON and the plot (%(default)s)"
    )
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.sections if name not in SECTIONS]:
        parser.error(f"no section is named {unknown[0]}; choose from {', '.join(SECTIONS)}")
    return arguments


def run(cluster: Cluster, name: str, quick: bool) -> Data:
    progress(f"== {name}: {SECTIONS[name].__doc__}")
    with cluster_lock(exclusive=SECTIONS[name].EXCLUSIVE):
        began, conditions = time.monotonic(), report.conditions(cluster)
        data = SECTIONS[name].run(cluster, quick)
    seconds = time.monotonic() - began
    progress(f"== {name} took {seconds:.0f} s")
    return {"conditions": conditions, "quick": quick, "seconds": seconds, "data": data}


def save(results: Data, file: Path, image: Path) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    rounded = json.loads(json.dumps(results), parse_float=lambda text: round(float(text), 5))
    lines = (f"{json.dumps(name)}: {json.dumps(result)}" for name, result in rounded.items())
    file.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    progress(f"wrote {file}")
    if "compare" in results:
        from tests.bench.plot import draw  # slow to import

        draw(compare.measurements(results["compare"]["data"]), image)
        progress(f"wrote {image}")


def write_docs(results: Data) -> None:
    """Sections that were not run keep their figures."""
    file = DOCS / "benchmark.json"
    results = (json.loads(file.read_text()) if file.exists() else {}) | results
    save(results, file, DOCS / "images" / "benchmark.png")
    for page in (DOCS / "benchmark.md", config.REPO / "README.md"):
        report.rewrite(page, report.blocks(results))


def main() -> int:
    arguments, cluster = parse(), Cluster()
    results: Data = {}
    wanted = [name for name in SECTIONS if name in (arguments.sections or SECTIONS)]
    for name in wanted:
        try:
            results[name] = run(cluster, name, arguments.quick)
        except Exception:  # the other sections are still worth having
            traceback.print_exc()
        else:
            print(f"\n## {name}\n\n{SECTIONS[name].details(results[name]['data'])}\n", flush=True)
    if results:
        blocks = report.blocks(results)
        title = "Targets, at smoke-test sizes" if arguments.quick else "Targets"
        print(f"## {title}\n\n{blocks['targets']}\n\n{blocks['conditions']}\n", flush=True)
        save(results, arguments.output / "benchmark.json", arguments.output / "benchmark.png")
        if arguments.write_docs:
            write_docs(results)
    if broken := [name for name in wanted if name not in results]:
        progress(f"NOT MEASURED: {', '.join(broken)}; see the errors above")
    return 1 if broken else 0


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
