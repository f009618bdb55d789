"""Clocks for work beside the program, which may have replaced those of `time` with its mocks."""

import time
from functools import partial

steady_s = partial(time.clock_gettime, time.CLOCK_MONOTONIC)
thread_cpu_s = partial(time.clock_gettime, time.CLOCK_THREAD_CPUTIME_ID)
