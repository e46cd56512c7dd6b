# These need verl and two ranks, so they are not searched for doctests.
collect_ignore = ["on_cpu.py", "sft.py", "two_ranks.py", "workers.py"]
