"""What a power cut would leave of a folder, going by the syncs that real processes make in it.

The disk promises no more than POSIX does. A file's sync keeps its bytes, and not its name. A folder's sync
keeps its names, and not their bytes. Whatever else was written may be there or not.
"""

import os
import stat
import struct
import subprocess
import threading
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from socketserver import UnixStreamServer
from tempfile import TemporaryDirectory

PAGE = 4096
_IDENTITY = struct.Struct("QQ")


def _torn(random, synced, written):
    """Each page is the old or the new one, and so is the length. A page never written reads as zeros."""
    pairs = list(zip_longest(synced, written, fillvalue=b""))
    content = b"".join(random.choice(pair).ljust(PAGE, b"\0") for pair in pairs)
    return [content[: sum(map(len, random.choice([synced, written])))]]


@dataclass(frozen=True)
class Image:
    """By inode: a file is a tuple of pages, and a folder is a dict from names to inodes."""

    top: tuple
    synced: dict
    written: dict

    def build(self, path, keeps, random, inode=None):
        """`keeps(path, is_folder)` tells whether unsynced writes reached the disk. None is for some pages."""
        inode = inode or self.top
        written = self.written[inode]
        is_folder = isinstance(written, dict)
        synced, kept = self.synced.get(inode, type(written)()), keeps(path, is_folder)
        left = _torn(random, synced, written) if kept is None else written if kept else synced
        if is_folder:
            path.mkdir(mode=0o700)
            for name, child in sorted(left.items()):
                self.build(path / name, keeps, random, child)
        else:
            path.touch(mode=0o600)
            path.write_bytes(b"".join(left))


class Disk:
    """All that is in `folder` now is taken as synced, but for the name `new` in it."""

    def __init__(self, folder, new, ignored):
        self._folder, self._ignored = folder, ignored
        self._open, self._pages, self._paths, self._written = {}, {}, {}, {}
        self._top = self._read(folder)
        names = {name: inode for name, inode in self._written[self._top].items() if name != new}
        self._synced = self._written | {self._top: names}

    def _read(self, path):
        descriptor = os.open(path, os.O_RDONLY)
        status = os.fstat(descriptor)
        inode = status.st_dev, status.st_ino
        # While it is open, no other file gets its number.
        if self._open.setdefault(inode, descriptor) != descriptor:
            os.close(descriptor)
        self._paths[inode] = path.relative_to(self._folder)
        if stat.S_ISDIR(status.st_mode):
            names = {}
            for name in set(os.listdir(self._open[inode])) - self._ignored:  # noqa: PTH208
                with suppress(FileNotFoundError):
                    names[name] = self._read(path / name)
            self._written[inode] = names
        else:
            content = os.pread(self._open[inode], status.st_size, 0)
            pages = (content[start : start + PAGE] for start in range(0, len(content), PAGE))
            self._written[inode] = tuple(self._pages.setdefault(page, page) for page in pages)
        return inode

    def image(self):
        self._read(self._folder)
        return Image(self._top, dict(self._synced), dict(self._written))

    @contextmanager
    def watching(self, before_sync):
        """Gives the environment for the processes. Their syncs wait, one at a time, for `before_sync`."""

        def sync(line, *_):
            with suppress(ConnectionError):  # A process that was killed meanwhile has synced nothing.
                if not (told := line.recv(_IDENTITY.size)):
                    return
                inode, image = _IDENTITY.unpack(told), self.image()
                if inode in image.written:
                    before_sync(self._paths[inode], image)
                line.sendall(b"!")
                if inode in image.written:
                    self._synced[inode] = image.written[inode]

        with ExitStack() as stack:
            stack.callback(lambda: [os.close(descriptor) for descriptor in self._open.values()])
            scratch = stack.enter_context(TemporaryDirectory())
            library, source = f"{scratch}/syncs.so", Path(__file__).with_name("syncs.c")
            subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
            server = stack.enter_context(UnixStreamServer(f"{scratch}/socket", sync))
            threading.Thread(target=server.serve_forever, args=[0.02]).start()
            stack.callback(server.shutdown)
            yield {"LD_PRELOAD": library, "SYNCS_SOCKET": server.server_address}
