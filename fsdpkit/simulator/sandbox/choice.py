"""Open the best sandbox that this machine allows, and tell the user what it kept the script from doing."""

import contextlib
import errno
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from fsdpkit.errors import FsdpkitError
from fsdpkit.simulator.outcome import Cause, Failure, Outcome
from fsdpkit.simulator.sandbox import caches
from fsdpkit.simulator.sandbox.overlay.start import overlay
from fsdpkit.simulator.sandbox.sandbox import Protection, Sandbox, Unavailable
from fsdpkit.simulator.settings import BYTECODE_FOLDER, FILES_FOLDER, is_simulated

_MOST_DENIALS = 5
_WHAT_DENIAL_MEANS = (
    "There is no copy-on-write overlay here ({}). So that your files stay as they are, writes from Python go to a "
    "scratch folder, and writes from other programs and from C libraries are denied."
)
_WHAT_NONE_MEANS = (
    "There is no sandbox here ({}). Writes from Python go to a scratch folder, but other programs and C libraries "
    "can change real files."
)
# The errors with which an overlay refuses a change, and what they mean there.
_OVERLAY_LIMITS = {
    errno.EOVERFLOW: "The rehearsal's overlay cannot copy a file or folder of another user or group for this writer.",
    errno.EROFS: "What the rehearsal's overlay cannot cover is read-only, so that your files stay as they are.",
    errno.EBUSY: "In the rehearsal's overlay, what lies beside a mount point may be a mount point itself.",
    errno.ENOSPC: "The rehearsal keeps what the script writes in TMPDIR, or in RAM if overlayfs cannot use that.",
    errno.EXDEV: "In the rehearsal's overlay, two folders of one file system may be on different mounts.",
}


@contextlib.contextmanager
def sandboxed(scratch: Path, folder: str, arguments: Sequence[str], allow_real_writes: bool) -> Iterator[Sandbox]:
    """`scratch` stays writable from inside. The script will start in `folder`, and be given `arguments`."""
    with contextlib.ExitStack() as stack:
        try:
            sandbox = stack.enter_context(overlay(scratch, folder, arguments))
        except Unavailable as reason:
            sandbox = _without_overlay(stack, scratch, str(reason), allow_real_writes)
        try:
            yield sandbox
        finally:
            caches.keep_downloads(sandbox.changes, folder)
            caches.keep_bytecode(sandbox.changes)


def _without_overlay(stack: contextlib.ExitStack, scratch: Path, reason: str, allow_real_writes: bool) -> Sandbox:
    from fsdpkit.simulator.sandbox.denial import linux, macos  # late, since most machines do without

    try:
        sandbox = macos.denial(scratch) if sys.platform == "darwin" else stack.enter_context(linux.denial(scratch))
    except Unavailable as second_reason:
        reason = f"{reason}; {second_reason}"
        # A rehearsal that a rehearsal starts is already inside whatever the user has agreed to.
        if not (allow_real_writes or is_simulated()):
            raise FsdpkitError(
                f"The script was not started, since this machine cannot keep it from changing your files ({reason}). "
                "Allow user namespaces or Landlock, or pass --allow-real-writes (allow_real_writes=True in Python). "
                "Writes from Python then still go to a scratch folder, but those of other programs and of C libraries "
                "are real."
            ) from None
        sandbox = Sandbox(Protection.NONE)
    changes = [("/", str(scratch / name)) for name in (FILES_FOLDER, BYTECODE_FOLDER)]
    return replace(sandbox, changes=changes, why_no_overlay=reason)


def variables(sandbox: Sandbox, scratch: Path) -> dict[str, str]:
    """What the script's environment needs in this sandbox."""
    # The hub's store of shared blobs keeps records that a download changes, and we may only add files.
    common = {"HF_HUB_DISABLE_SHARED_BLOBS": "1"}
    if sandbox.protection is Protection.OVERLAY:
        return common
    return common | {
        "TMPDIR": str(scratch / "tmp"),
        "HF_MODULES_CACHE": str(scratch / "modules"),  # `import` does not see redirected files
        "HF_HUB_DISABLE_XET": "1",  # it downloads from Rust
    }


def explained(outcome: Outcome, sandbox: Sandbox) -> Outcome:
    """Add what was denied and why. An error that the sandbox may have caused is not blamed on the script."""
    meaning = {Protection.DENIAL: _WHAT_DENIAL_MEANS, Protection.NONE: _WHAT_NONE_MEANS}.get(sandbox.protection, "")
    remark, denied = meaning.format(sandbox.why_no_overlay), list(dict.fromkeys(sandbox.denied))
    if denied:
        more = f" and {len(denied) - _MOST_DENIALS} more" if len(denied) > _MOST_DENIALS else ""
        remark += f" Denied: {', '.join(denied[:_MOST_DENIALS])}{more}."
    failure = outcome.failure
    if failure and failure.cause is Cause.SCRIPT:
        if sandbox.protection is Protection.OVERLAY:
            limits = [text for code, text in _OVERLAY_LIMITS.items() if os.strerror(code) in failure.message]
            failure = _excused(failure, limits[0]) if limits else failure
        elif sandbox.protection is Protection.DENIAL and _follows_from_denial(failure.message, denied):
            failure = _excused(failure, "The rehearsal's sandbox denied a write that it could not redirect.")
    return replace(outcome, failure=failure, sandbox=remark)


def _follows_from_denial(message: str, denied: Sequence[str]) -> bool:
    if sys.platform == "darwin":  # which does not tell us what it denies
        return os.strerror(errno.EPERM) in message
    signs = [os.strerror(errno.EACCES), "CalledProcessError", *(os.path.basename(path) or path for path in denied)]
    return bool(denied) and any(sign in message for sign in signs)


def _excused(failure: Failure, reason: str) -> Failure:
    return replace(failure, cause=Cause.UNKNOWN, message=f"{failure.message}\n{reason}")
