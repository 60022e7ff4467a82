"""Does random file operations below the working directory if given a seed, and prints all that is there."""

import os
import random
import stat
import sys
import zlib

NAMES = [
    b"a",
    b"b",
    b"c",
    b"with space",
    b"-",
    b"\xff\xfe",
    b"new\nline",
    b"back\\slash",
    b".wh.a",
    b"n" * 255,
]


def walk(top=b"."):
    for name in sorted(os.listdir(top)):
        path = top + b"/" + name
        found = os.lstat(path)
        yield path, found
        if stat.S_ISDIR(found.st_mode):
            yield from walk(path)


def remove(path):
    if stat.S_ISDIR(os.lstat(path).st_mode):
        for name in os.listdir(path):
            remove(path + b"/" + name)
        os.rmdir(path)
    else:
        os.unlink(path)


def write(path, offset, data, flags=0):
    file = os.open(path, os.O_WRONLY | os.O_CREAT | flags)
    os.pwrite(file, data, offset)
    os.close(file)


def change(dice):
    entries = list(walk())

    def pick(test):
        return dice.choice([path for path, found in entries if test(found.st_mode)] or [b"missing"])

    file, directory, any_ = pick(stat.S_ISREG), pick(stat.S_ISDIR), pick(bool)
    new = dice.choice([b".", directory]) + b"/" + dice.choice(NAMES)
    data, times = dice.randbytes(dice.choice([0, 3, 5000, 80000])), (0, dice.randrange(1 << 60))
    make = [
        lambda path: write(path, 0, data, os.O_EXCL),
        lambda path: write(path, 1 << 20, data, os.O_EXCL),
        lambda path: os.mkdir(path),
        lambda path: os.mkdir(path, 0o1750),
        lambda path: os.symlink(dice.choice(NAMES), path),
        lambda path: os.link(file, path),
        os.mkfifo,
    ]

    def edit_unseen():
        before = os.stat(file)
        write(file, 0, dice.randbytes(min(before.st_size, 8)))
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))

    noted = dice.choice([file, directory])
    dice.choice(
        [lambda: dice.choice(make)(new)] * 12
        + [
            lambda: (remove(any_), dice.choice(make)(any_)),
            lambda: remove(any_),
            lambda: os.link(file, new),
            lambda: os.rename(any_, new),
            lambda: os.rename(directory, new),
            lambda: write(file, dice.randrange(9000), data),
            lambda: os.truncate(file, dice.choice([0, 10, 2 << 20])),
            edit_unseen,
            lambda: os.chmod(noted, dice.randrange(0o10000)),
            lambda: os.lchown(any_, dice.choice([0, 5, 70000]), dice.choice([0, 7])),
            lambda: os.utime(any_, ns=times, follow_symlinks=False),
            lambda: os.setxattr(noted, dice.choice(["user.a", "user.b"]), data[:20]),
            lambda: os.removexattr(noted, "user.a"),
        ]
    )()


def describe():
    first_names = {}
    for path, found in walk():
        facts = [oct(found.st_mode), found.st_uid, found.st_gid, found.st_mtime_ns]
        if not stat.S_ISDIR(found.st_mode):
            facts += [found.st_nlink, first_names.setdefault((found.st_dev, found.st_ino), path)]
        if stat.S_ISLNK(found.st_mode):
            facts += [os.readlink(path)]
        else:
            facts += [(name, os.getxattr(path, name)) for name in sorted(os.listxattr(path))]
        if stat.S_ISREG(found.st_mode):
            with open(path, "rb") as file:
                facts += [found.st_size, zlib.crc32(file.read())]
            facts += ["sparse"] * (found.st_size >= 1 << 20 and found.st_blocks < 1024)
        print(path, *facts)


for seed in sys.argv[1:]:
    dice = random.Random(int(seed))
    for _ in range(60):
        try:
            change(dice)
        except OSError:
            pass  # Many random operations make no sense, such as moving a directory into itself.
describe()
