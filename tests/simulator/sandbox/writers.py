"""A training script that first changes files in many ways, each in a folder of its own.

`python writers.py ADDRESS PLACE...` sends what it then reads back to a Unix socket, as some commands drop its output.
"""

import ctypes
import io
import json
import mmap
import multiprocessing
import os
import posix
import shutil
import socket
import sqlite3
import subprocess
import sys
import tarfile
from pathlib import Path

LIBC = ctypes.CDLL(None)
LIBC.fopen.restype = ctypes.c_void_p


def plant(folder):
    (folder / "dir").mkdir(parents=True)
    for name in ("file", "other", "dir/inner"):
        (folder / name).write_text(f"precious {name}")
    (folder / "link").symlink_to("file")
    with tarfile.open(folder / "archive", "w") as archive:
        archive.add(folder / "other", "file")
    with sqlite3.connect(folder / "database") as database:
        database.execute("pragma synchronous = off")
        database.execute("create table runs (loss)")
    database.close()


def look(folder):
    """What a way may have changed. An old time stands out; a recent one differs between runs."""
    seen = {}
    for path in sorted(Path(folder).rglob("*")):
        status = path.lstat()
        contents = os.readlink(path) if path.is_symlink() else path.read_bytes()[:40].hex() if path.is_file() else None
        if path.name == "archive":
            contents = status.st_size
        attributes = [] if path.is_symlink() else [name for name in os.listxattr(path) if name == "user.note"]
        size = status.st_size if path.is_file() else 0
        seen[str(path.relative_to(folder))] = [
            contents,
            size,
            status.st_mode & 0o170177,
            status.st_mtime < 100,
            attributes,
        ]
    return seen


def shell(command):
    return lambda: subprocess.run(command, shell=True, check=True, capture_output=True)


def python(code, *options, **environment):
    return lambda: subprocess.run(
        [sys.executable, *options, "-c", code], env=environment, check=True, capture_output=True
    )


def c(function, *arguments):
    def call():
        if getattr(LIBC, function)(*arguments) < 0:
            raise OSError(function)

    return call


def c_stream():
    if not (stream := LIBC.fopen(b"file", b"w")):
        raise OSError("fopen")
    LIBC.fputs(b"new", ctypes.c_void_p(stream))
    LIBC.fclose(ctypes.c_void_p(stream))


def through_a_mapping():
    with open("file", "r+b") as file, mmap.mmap(file.fileno(), 0) as mapping:
        mapping[:3] = b"new"


def through_a_hard_link():
    os.link("file", "twin")
    Path("twin").write_text("new")


def in_sqlite():
    with sqlite3.connect("database") as database:
        database.execute("pragma synchronous = off")
        database.execute("create table more (loss)")
    database.close()


def in_a_fork():
    (child := multiprocessing.get_context("fork").Process(target=Path("file").write_text, args=["new"])).start()
    child.join()


def start_a_folder_afresh():
    shutil.rmtree("dir")
    os.mkdir("dir")


def with_torch():
    import torch

    torch.save(torch.ones(1), "file")


def with_safetensors():
    import numpy
    import safetensors.numpy

    safetensors.numpy.save_file({"x": numpy.ones(1)}, "file")


def with_numpy():
    import numpy

    numpy.memmap("file", mode="r+")[:3] = 0


def with_arrow():
    import pyarrow

    with pyarrow.OSFile("file", "wb") as file:
        file.write(b"new")


def with_tokenizers():
    import tokenizers

    tokenizers.Tokenizer(tokenizers.models.BPE()).save("file")
    tokenizers.Tokenizer.from_file("file")


# These also work where writes are redirected.
FROM_PYTHON = {
    "open": lambda: Path("file").write_text("new"),
    "append": lambda: os.write(os.open("file", os.O_WRONLY | os.O_APPEND), b"new"),
    "create": lambda: Path("new").write_text("new"),
    "through a symbolic link": lambda: Path("link").write_text("new"),
    "through a hard link": through_a_hard_link,
    "mmap": through_a_mapping,
    "truncate": lambda: os.truncate("file", 2),
    "chmod": lambda: os.chmod("file", 0o700),
    "utime": lambda: os.utime("file", (1, 1)),
    "setxattr": lambda: os.setxattr("file", "user.note", b"new"),
    "replace": lambda: os.replace("other", "file"),
    "move into a folder": lambda: Path("other").rename("dir/inner"),
    "rename a folder": lambda: os.rename("dir", "old"),
    "remove": lambda: os.remove("file"),
    "rmtree": start_a_folder_afresh,
    "copy": lambda: shutil.copy("other", "file"),
    "sqlite": in_sqlite,
    "fork": in_a_fork,
    "torch.save": with_torch,
    "safetensors": with_safetensors,
    "tokenizers": with_tokenizers,
    "numpy.memmap": with_numpy,
}
FROM_ELSEWHERE = {
    "FileIO": lambda: io.FileIO("file", "w").close(),
    "posix.unlink": lambda: posix.unlink("file"),
    "fchmod": lambda: os.fchmod(posix.open("file", os.O_RDONLY), 0o700),
    "pyarrow": with_arrow,
    "C fopen": c_stream,
    "C open to read, truncating": c("open", b"file", os.O_RDONLY | os.O_TRUNC),
    "C truncate": c("truncate", b"file", ctypes.c_long(2)),
    "C rename": c("rename", b"other", b"file"),
    "C unlink": c("unlink", b"file"),
    "C mkdir": c("mkdir", b"new", 0o755),
    "C chmod": c("chmod", b"file", 0o700),
    "C symlink": c("symlink", b"other", b"new"),
    "echo": shell("echo new > file"),
    "echo appending": shell("echo new >> file"),
    "mv": shell("mv other file"),
    "mv a folder": shell("mv dir old"),
    "cp": shell("cp other file"),
    "rm": shell("rm -r dir"),
    "ln": shell("ln file twin && echo new > twin"),
    "sed": shell("sed -i s/precious/new/ file"),
    "dd": shell("echo new | dd of=file conv=notrunc"),
    "tar": shell("tar xf archive --no-same-owner"),
    "find": shell("find dir -type f -delete"),
    "touch": shell("touch -d @1 file"),
    "chmod(1)": shell("chmod -R 700 dir"),
    "mkfifo": shell("mkfifo new"),
    "by /proc": shell("echo new > /proc/self/cwd/file"),
    "a child with no environment": python("open('file', 'w')"),
    "a child with its own PYTHONPATH": python("import os; os.remove('file')", PYTHONPATH="."),
    "an isolated child": python("import os; os.rename('other', 'file')", "-I", "-S"),
}
WAYS = FROM_PYTHON | FROM_ELSEWHERE


def change_everything(places):
    """The ways take turns at the places. For each, whether it raised an error, and what its folder holds afterwards."""
    results = {}
    for number, (name, way) in enumerate(WAYS.items()):
        os.chdir(folder := os.path.join(places[number % len(places)], str(number)))
        try:
            way()
            error = ""
        except Exception as failure:
            error = repr(failure)
        results[name] = [error, look(folder)]
    return results


if __name__ == "__main__":
    import torch

    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as line:
        line.sendto(json.dumps(change_everything(sys.argv[2:])).encode(), sys.argv[1])
    if torch.cuda.is_available():
        model = torch.nn.Linear(2, 2).cuda()
        model(torch.ones(1, 2).cuda()).sum().backward()
        torch.optim.SGD(model.parameters()).step()
