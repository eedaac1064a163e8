"""Every benchmark that needs no GPU, one after another. `make bench` runs this; it takes a few hours on two cores."""

import argparse
import subprocess
import sys

from benchmarks import common

READ_TEXT = ("speed", "convergence", "time_to_loss", "boundaries", "step_plans", "elastic", "sites", "tokenizing")
OTHERS = ("sharding", "codec", "head", "loading", "saving", "kills", "h3_speed", "h3_synthetic")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    common.add_corpus_flag(parser)
    corpus, failed = parser.parse_args().corpus, []
    for name in (*READ_TEXT, *OTHERS):
        print(f"\n## {name}", flush=True)
        flags = ["--corpus", str(corpus.resolve())] if corpus and name in READ_TEXT else []
        if name == "convergence":
            flags.append("--trials")
        if subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *flags], cwd=common.ROOT).returncode:
            failed.append(name)
    sys.exit(f"These did not run to their end: {', '.join(failed)}." if failed else None)


if __name__ == "__main__":
    main()
