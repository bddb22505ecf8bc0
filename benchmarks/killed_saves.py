"""Kill one of two CPU ranks at random moments of each kind of save, and check that a whole checkpoint is left.

python benchmarks/killed_saves.py [--kills 20] [--width 1024] [--kinds KIND ...] [--every-step]

With --every-step, a single rank is killed before each of the save's renames and deletions in turn.
"""

import argparse
import itertools
import os
import random
import signal
import sys
import time

from savers import KINDS, subject_of


def kill_at_random(subject, kills):
    """Yields after each kill. The next job's first save has to get past the dead holder's lock, and clear its draft."""
    for step in range(0, 4 * kills, 4):
        job = subject.start(ranks=2)
        for done in (step, step + 1):  # the first save also imports things
            start = time.monotonic()
            job.give(done), job.wait()
        assert not subject.litter(), subject.litter()
        seconds = time.monotonic() - start
        job.give(step + 2)
        time.sleep(random.uniform(0, seconds))
        random.choice(job.ranks).kill()
        time.sleep(seconds)  # time for the survivor to do harm, and then the end that a launcher would give it
        job.end()
        yield step + 1, step + 2


def kill_at_every_step(subject):
    for count in itertools.count():

        def doomed(steps, count=count):
            yield next(steps)
            step, changes = next(steps), itertools.count()

            def kill(event, arguments):
                is_change = event in ("os.rename", "os.remove") and str(subject.path.parent) in str(arguments[0])
                if is_change and next(changes) == count:
                    os.kill(os.getpid(), signal.SIGKILL)

            sys.addaudithook(kill)
            yield step
            yield from steps

        job, step = subject.start(ranks=1, watch=doomed), 6 * count + 4
        job.give(step), job.wait()
        assert not subject.litter(), subject.litter()
        try:
            job.give(step + 1), job.wait()
        except EOFError:
            yield step, step + 1
        else:
            return
        finally:
            job.end()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--every-step", action="store_true")
    options = parser.parse_args()
    for kind in options.kinds:
        with subject_of(kind, options.width) as subject:
            interrupted = []
            for steps in kill_at_every_step(subject) if options.every_step else kill_at_random(subject, options.kills):
                interrupted.append(bool(subject.litter()))
                subject.assert_holds_one_of(*steps)
        print(
            f"{kind}: {len(interrupted)} kills, {sum(interrupted)} inside the save, and no checkpoint lost", flush=True
        )


if __name__ == "__main__":
    main()
