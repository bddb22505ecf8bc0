"""Kill one of two CPU ranks at random moments of a save, and check that a whole checkpoint is left.

python benchmarks/killed_saves.py [--kills 20] [--width 1024] [--kinds all | KIND ...] [--every-step]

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


def begin_save(subject, job, step):
    """Returns when the save starts to write, since a kill while the weights are gathered would test nothing."""
    job.give(step)
    while not subject.litter() and not job.lines[0].poll(0.0005):
        pass
    return time.monotonic()


def kill_at_random(subject):
    """Yields after each kill. The next job's first save has to get past the dead holder's lock, and clear its draft."""
    for step in itertools.count(0, 4):
        job = subject.start(ranks=2)
        job.give(step), job.wait()
        assert not subject.litter(), subject.litter()
        start = begin_save(subject, job, step + 1)  # the first save also imported things, so this one is timed
        job.wait()
        seconds = time.monotonic() - start
        begin_save(subject, job, step + 2)
        time.sleep(random.uniform(0, seconds))
        is_saving = bool(subject.litter())
        random.choice(job.ranks).kill()
        time.sleep(seconds)  # time for the survivor to do harm, and then the end that a launcher would give it
        job.end()
        yield is_saving, (step + 1, step + 2)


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
            yield True, (step, step + 1)
        else:
            return
        finally:
            job.end()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--kinds", nargs="+", choices=[*KINDS, "all"], default=["save"])
    parser.add_argument("--every-step", action="store_true")
    options = parser.parse_args()
    for kind in KINDS if "all" in options.kinds else options.kinds:
        with subject_of(kind, options.width) as subject:
            kills = 0
            for is_saving, steps in kill_at_every_step(subject) if options.every_step else kill_at_random(subject):
                subject.assert_holds_one_of(*steps)
                kills += is_saving  # one that came too late does not count
                if kills == options.kills and not options.every_step:
                    break
        print(f"{kind}: {kills} kills while files were being written, and no checkpoint lost", flush=True)


if __name__ == "__main__":
    main()
