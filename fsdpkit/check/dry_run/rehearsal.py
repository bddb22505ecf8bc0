"""Run one file on virtual GPUs, and turn what happened into findings."""

import re
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fsdpkit.check.dry_run.reports import Digest, Driving, Seen, Shortened, ValuesWanted
from fsdpkit.check.finding import Finding
from fsdpkit.check.rules import RULES
from fsdpkit.check.source import Place, Source, read_source
from fsdpkit.simulator.hardware import GIB, lay_out
from fsdpkit.simulator.inputs import parse_input
from fsdpkit.simulator.launch import simulate
from fsdpkit.simulator.outcome import Cause, Failure, Outcome, Site
from fsdpkit.simulator.settings import Simulation

MOST_SECONDS = 120
_MOST_STEPS = 200  # for loops that cannot be shortened
_MOST_STEPS_UNCUT = 1000
_SPOIL_WEIGHTS = {"float16-out-of-range", "constant-rounded-away", "constant-overflow", "adam-epsilon-in-half"}
# Faults whose error is raised on a line that their finding does not name, with the words of that error.
_FORETOLD = {"ddp-unused-parameter": "to have finished reduction", "scaler-missing": "_scale is None"}
# What the script needs from the machine or the command line, and does not get.
_NOT_SET_UP = re.compile(r"(ModuleNotFound|FileNotFound|Permission|Connection|URL|HTTP|OS|EOF)Error|exited with status")
_IN_ENVIRON = re.compile(r'(frozen os>|/os\.py)", line \d+, in __getitem__')
_NO_LAUNCHER = re.compile(r"KeyError: '(LOCAL_RANK|RANK|WORLD_SIZE)'|expected, but not set")


@dataclass(frozen=True)
class Request:
    path: Path
    gpus: str | None = None
    ranks: int = 1
    model: str | None = None
    inputs: Sequence[str] = ()
    arguments: Sequence[str] = ()
    timeout: float = MOST_SECONDS
    allow_real_writes: bool = False


@dataclass(frozen=True)
class Result:
    findings: list[Finding] = field(default_factory=list)
    summary: str = ""
    problem: str | None = None  # why the run says less than it should
    sandbox: str = ""  # as in Outcome


def rehearse(request: Request, known: Sequence[Finding] = ()) -> Result:
    """A fault that a `known` finding already names is left out: reading finds the cause, and a run the symptom."""
    source = read_source(request.path)
    source.tree  # noqa: B018  (a syntax error is raised here, as for a static check)
    outcome = _simulate(request)
    shapes_only = not _values_may_matter(outcome)
    if not shapes_only:
        outcome = _simulate(request, shapes_only=False)
    is_certain = True
    if _cut_may_matter(outcome):
        whole = _simulate(request, shapes_only, shortens=False)
        is_certain = bool(whole.failure) or not (whole.stopped or whole.timed_out)
        outcome = whole if is_certain else outcome

    faults, problem = list(_silent_faults(outcome, source)), _problem(request, outcome) if is_certain else None
    if outcome.failure and not problem:
        faults.append(_crash(outcome, outcome.failure, is_certain))
    if _SPOIL_WEIGHTS & ({old.rule for old in known} | {seen.rule for seen in faults}):
        faults = [seen for seen in faults if seen.rule != "weights-not-finite"]
    findings = [_finding(request, seen) for seen in faults if not any(_repeats(seen, old) for old in known)]
    return Result(findings, _summary(request, outcome), problem and f"{request.path}: {problem}", outcome.sandbox)


def _simulate(request: Request, shapes_only: bool = True, shortens: bool = True) -> Outcome:
    inputs = [(each.name, each.dtype, each.shape) for each in map(parse_input, request.inputs)]
    steps, observer = _MOST_STEPS if shortens else _MOST_STEPS_UNCUT, "fsdpkit.check.dry_run.observer"
    simulation = Simulation(
        lay_out(request.gpus, request.ranks),
        shapes_only,
        steps,
        request.timeout,
        quiet=True,
        observer=observer,
        allow_real_writes=request.allow_real_writes,
    )
    with tempfile.TemporaryDirectory(prefix="fsdpkit-") as folder:
        # A file of its own, because launchers start further ranks from the path in sys.argv.
        starter = Path(folder, "site-packages", f"{request.path.stem}.py")
        starter.parent.mkdir()
        starter.write_text(
            "from fsdpkit.check.dry_run.start import start as __start__\n"
            "from fsdpkit.simulator.inputs import Input as __input__\n"
            f"__start__(globals(), {str(request.path.absolute())!a}, {request.model!a}, "
            f"[__input__(*each) for each in {inputs!a}], {shortens})\n"
        )
        return simulate(simulation, [str(starter), *request.arguments])


def _has(outcome: Outcome, kind: type) -> bool:
    return any(isinstance(report, kind) for report in outcome.observations)


def _values_may_matter(outcome: Outcome) -> bool:
    """A small model is run again with real numbers, after an error that followed a guess or for float16's sake."""
    failure, peak = outcome.failure, sum(usage.peak_allocated for usage in outcome.usages)
    if failure is None:
        return _has(outcome, ValuesWanted) and peak < GIB // 16
    guessed = any("--shapes-only" in str(text) for text in (*outcome.notes, failure.message))
    return failure.cause in (Cause.SCRIPT, Cause.UNKNOWN) and guessed and peak < GIB


def _cut_may_matter(outcome: Outcome) -> bool:
    """Code may count on whole epochs, or on a file that a later one writes."""
    causes = (Cause.SCRIPT, Cause.COLLECTIVE)
    return bool(outcome.failure and outcome.failure.cause in causes and _has(outcome, Shortened))


def _problem(request: Request, outcome: Outcome) -> str | None:
    failure = outcome.failure
    if failure is None:
        stuck = outcome.timed_out and not outcome.steps
        return f"no optimizer step in {request.timeout:g} seconds. Try a longer --timeout." if stuck else None
    where = f" (line {failure.stack[-1].line} of {Path(failure.stack[-1].path).name})" if failure.stack else ""
    if request.ranks == 1 and _NO_LAUNCHER.search(failure.message):
        return f"the script expects a launcher{where}. Pass --ranks 2."
    if request.gpus is None and "invalid device ordinal" in failure.message:
        return f"the script uses more GPUs than the dry run has{where}. Pass their number as --gpus."
    if failure.cause is Cause.UNKNOWN:
        return f"the dry run cannot go on{where}: {' '.join(failure.message.splitlines())}"
    if failure.message.startswith("KeyError") and _IN_ENVIRON.search(failure.traceback):
        return f"the script needs an environment variable{where}: {failure.message.partition(': ')[2]}."
    if failure.cause is Cause.SCRIPT and _NOT_SET_UP.search(failure.message):
        return f"the script cannot run here{where}: {failure.message.removesuffix('.')}. Its arguments go after --."
    return None


def _summary(request: Request, outcome: Outcome) -> str:
    if not outcome.failure and not any(usage.peak_reserved for usage in outcome.usages):
        return "The dry run used no GPU. For a file that only defines a model, pass --model and --input."
    cut = _has(outcome, Shortened)
    ending = "failed" if outcome.failure else "was stopped" if outcome.stopped or outcome.timed_out else "finished"
    return (
        f"The dry run on virtual GPUs {ending} after {outcome.steps} optimizer steps{', with loops cut short' * cut}."
    )


def _silent_faults(outcome: Outcome, source: Source) -> Iterator[Seen]:
    """The first of each rule, over all ranks."""
    faults = [report for report in outcome.observations if isinstance(report, Seen)]
    first_values: dict[object, int] = {}
    for report in outcome.observations:
        if isinstance(report, Digest) and first_values.setdefault(report.key, report.value) != report.value:
            faults.append(report.otherwise)
    rules = set()
    for seen in sorted(faults, key=lambda seen: not seen.is_certain):
        if seen.rule not in rules and not (seen.unless and source.mentions(seen.unless)):
            rules.add(seen.rule)
            yield seen


def _crash(outcome: Outcome, failure: Failure, is_certain: bool) -> Seen:
    clues = [clue.site for clue in failure.clues if clue.site]
    sites = (*failure.stack[::-1], *clues)
    places = [f"{clue.text} at {_seen_from(clue.site, sites[0])}" if clue.site else clue.text for clue in failure.clues]
    message = " ".join(
        [" ".join(failure.message.split()[:80]).removesuffix(".") + ".", *(f"{p[0].upper()}{p[1:]}." for p in places)]
    )
    rule = {
        Cause.DEVICE: "missing-transfer" if len(set(re.findall(r"cuda:\d+", message))) > 1 else "device-mismatch",
        Cause.DTYPE: "dtype-mismatch",
        Cause.MEMORY: "out-of-memory",
        Cause.COLLECTIVE: "ranks-share-gpu" if "Duplicate GPU" in message else "collectives-differ",
    }.get(failure.cause, "crash")
    if rule == "device-mismatch" and "same device" not in message:
        rule = "crash"
    if ways := [report.how for report in outcome.observations if isinstance(report, Driving)]:
        message += f" This happens {ways[-1]}."
    if not is_certain:
        message += " This may come from the loops being cut short."
    return Seen(rule, message, sites, is_certain)


def _seen_from(site: Site, other: Site) -> str:
    return f"line {site.line}" + (f" of {Path(site.path).name}" if site.path != other.path else "")


def _finding(request: Request, seen: Seen) -> Finding:
    own = str(request.path.absolute())
    first = next((site for site in seen.sites if Path(site.path).is_file()), Site(own, 1))
    source = read_source(request.path if first.path == own else Path(first.path))
    text = source.lines[first.line - 1]
    column = Place(source, first.line, len(text) - len(text.lstrip())).column
    rule, (cell, line) = RULES[seen.rule], source.locate(first.line)
    severity = rule.severity if seen.is_certain else "note"
    return Finding(rule.name, severity, source.path, line, column, seen.message, rule.hint, cell)


def _repeats(seen: Seen, old: Finding) -> bool:
    if old.severity == "note" and old.rule != seen.rule:
        return False
    if old.rule in _FORETOLD and _FORETOLD[old.rule] in seen.message:
        return True
    source = read_source(Path(old.path))
    sites = seen.sites if old.rule == seen.rule or old.severity == "error" else seen.sites[:1]
    lines = [site.line for site in sites if Path(site.path).resolve() == Path(old.path).resolve()]
    return any(line in old.related or source.locate(line) == (old.cell, old.line) for line in lines)
