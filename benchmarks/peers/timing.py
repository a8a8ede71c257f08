"""How every side of speed.py is timed and called."""

import json
import sys
import time
from pathlib import Path
from statistics import median

REPEATS = 3


def seconds_each(work, count):
    """The seconds for one unit, where `work(count)` does `count` of them: the median, after a shorter warm-up."""
    work(max(count // 4, 1))
    timings = []
    for _ in range(REPEATS):
        started = time.perf_counter()
        work(count)
        timings.append(time.perf_counter() - started)
    return median(timings) / count


def seconds_a_call(function, count):
    def work(count):
        for _ in range(count):
            function()

    return seconds_each(work, count)


def bytes_in(folder):
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())


def serve(functions):
    """Run the jobs on the command line, each a function's name and its arguments, and print their results."""
    print(json.dumps([functions[name](**arguments) for name, arguments in json.loads(sys.argv[1])["jobs"]]))
