"""Ways to look at a disk cache's folder, and to damage it."""

import os
from contextlib import suppress

from tests.support.daemons import until


def folder_of(daemon):
    return daemon.flags["cache_dir"] / "prompts-v1"


def files_of(daemon):
    """The finished ones, in the order of their lengths."""
    files = [path for path in folder_of(daemon).glob("*") if path.name.count("-") == 5]
    return sorted(files, key=lambda path: int(path.name.split("-")[2].lstrip("pagest")))


def bytes_on_disk(daemon):
    """Of the files that were all there at once, after the listing."""
    total = 0
    for path in list(folder_of(daemon).glob("*")):
        with suppress(FileNotFoundError):
            total += path.lstat().st_blocks * 512
    return total


def wait_for_files(daemon, count):
    return until(lambda: len(files := files_of(daemon)) >= count and files)


def stop(daemon):
    daemon.process.terminate()
    assert daemon.process.wait() == 0, daemon.log


def restart(daemon, **changes):
    stop(daemon)
    return daemon.launch(**changes).wait_ready()


def warnings_of(daemon):
    return [line for line in daemon.log.splitlines() if "WARNING" in line or "ERROR" in line]


def _flip_a_bit(path, other, rng):
    content = bytearray(path.read_bytes() or b"0")
    content[rng.randrange(len(content))] ^= 1 << rng.randrange(8)
    path.write_bytes(content)


def _zero_a_block(path, other, rng):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(bytes(512))


def _swap(path, other, rng):
    """Each is then a sound file, under another's name."""
    aside = path.parent.with_name("aside")
    path.rename(aside)
    other.rename(path)
    aside.rename(other)


DAMAGES = {
    "torn": lambda path, other, rng: os.truncate(path, rng.randrange(path.stat().st_size or 1)),
    "a bit": _flip_a_bit,
    "zeros": _zero_a_block,
    "foreign": _swap,
    "missing": lambda path, other, rng: path.unlink(),
}
