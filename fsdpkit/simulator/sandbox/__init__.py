"""Keep a rehearsal from changing the user's files.

[Note: Three kinds of sandbox]

A training script writes through Python, through C libraries and through other programs, so only the operating system
can stop all of it. `choice` takes the first of these that the machine allows:

1. `overlay/`: the script gets a copy-on-write view of every file system, from Linux's overlayfs. Every write works,
   is read back, and is thrown away at the end.
2. `denial/`: the kernel refuses every change outside a scratch folder, through Landlock on Linux or a sandbox profile
   on macOS. So that ordinary scripts still run, `redirect/` sends the writes that Python can see to that folder.
3. `redirect/` alone, which protects nothing from C libraries and programs. The user has to ask for this.

No folder of the user's is ever writable from inside, not even a download cache, so no environment variable can name
one. Instead, `caches` copies finished downloads out of the sandbox.
"""
