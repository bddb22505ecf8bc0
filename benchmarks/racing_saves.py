"""Have two jobs save to one path at once, and check that both succeed and that a checkpoint of one step is left.

python benchmarks/racing_saves.py [--pairs 200] [--ranks 1] [--width 256] [--kinds KIND ...]
"""

import argparse
import random
import shutil
import time

from savers import KINDS, subject_of


def race(subject, pairs, ranks):
    jobs, seconds = [subject.start(ranks) for _ in range(2)], 0.0
    try:
        for step in range(0, 2 * pairs, 2):
            if step % 8 == 0:  # a first save takes another way than a later one
                shutil.rmtree(subject.path.parent, ignore_errors=True)
            start = time.monotonic()
            jobs[0].give(step)
            time.sleep(random.uniform(0, seconds / 4))
            jobs[1].give(step + 1)
            jobs[0].wait(), jobs[1].wait()
            seconds = min(time.monotonic() - start, seconds or float("inf"))
            assert not subject.litter(), subject.litter()
            subject.assert_holds_one_of(step, step + 1)
    finally:
        jobs[0].end(), jobs[1].end()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=200)
    parser.add_argument("--ranks", type=int, default=1, help="in each job")
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    options = parser.parse_args()
    for kind in options.kinds:
        with subject_of(kind, options.width) as subject:
            race(subject, options.pairs, options.ranks)
        print(f"{kind}: {options.pairs} pairs of racing saves, and each left a checkpoint of one step", flush=True)


if __name__ == "__main__":
    main()
