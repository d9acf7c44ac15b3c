"""killed_run.py SIGNAL N ARGUMENT...: bq2hive, signalled just before or after its Nth outside call."""

import itertools
import os
import signal
import sys

from bq2hive.cli.main import main
from bq2hive.systems import hive, read_api, shell, storage

number, fatal, points = getattr(signal, sys.argv.pop(1)), int(sys.argv.pop(1)), itertools.count(1)


def deadly(function, name, counts=lambda *arguments: True):
    def pass_point(when):
        if next(points) == fatal:
            os.write(2, f"SIGNALLED {when} {name}\n".encode())
            os.kill(os.getpid(), number)

    def wrapped(*arguments, **options):
        if not counts(*arguments):
            return function(*arguments, **options)
        pass_point("before")
        result = function(*arguments, **options)
        pass_point("after")
        return result

    return wrapped


hive.Hive._run = deadly(hive.Hive._run, "hive", lambda self, sql, *rest: sql.startswith(("CREATE", "ALTER", "DROP")))
shell.Shell.run = deadly(shell.Shell.run, "master")
storage.Upload.finish = deadly(storage.Upload.finish, "staging")
read_api.ReadApi.open = deadly(read_api.ReadApi.open, "read")
main()
