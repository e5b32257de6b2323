"""Counting what a process does, adding up a job's processes, and naming what slows them.

counting.py   what the engine calls: a wait has ended, a request is sent
waits.py      the waits that are under way
recorder.py   this process's counts, and those of its job
publisher.py  keeps this process's record up to date
records.py    the folder of records, one for each process
processes.py  which processes run, and who started whom
tally.py      the counts of any set of processes
sample.py     which bytes were downloaded more than once
diagnosis.py  the likely cause of a slow job
"""
