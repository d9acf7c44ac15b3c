"""Has a sandbox's `hadoop fs` run in a JVM that is up already. Starting one for each call took most of the tests' time.

It is Hadoop's own FsShell either way. The demo and the benchmarks start it afresh, as a cluster does.
"""

import re
import shlex
from pathlib import Path

from bq2hive.sandbox import processes

_CLIENT = """#!/bin/bash
[[ $1 = fs && " $* " != *" - "* ]] || exec {cold} "$@"
shift
words=()
for word; do  # the server has another working folder
  if [[ $word != [/-]* && -e $word ]]; then words+=("$PWD/$word"); else words+=("$word"); fi
done
folder=$(mktemp -d) && exec 3<>/dev/tcp/127.0.0.1/{port} || exit
trap 'rm -rf "$folder"' EXIT
printf '%s\\0' "$folder" $# "${{words[@]}}" >&3
read -r status <&3
cat "$folder/output"
cat "$folder/errors" >&2
exit "${{status:-99}}"
"""


def install(root):
    cold, port = root / "bin/hdfs", processes.free_port()
    java = shlex.split(re.search(r'(?m)^exec (.*?)"\$', cold.read_text())[1])
    source = Path(__file__).with_name("WarmFsShell.java")
    processes.start(root, "fs_shell", port, [*java, "-Xmx1g", source, str(port)]).wait_until_listening()
    (root / "bin/hadoop").write_text(_CLIENT.format(cold=cold, port=port))
