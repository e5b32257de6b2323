"""Threads and processes that use warmfs under faults, and a model that judges what they saw.

conductor   runs the rounds, kills workers, and hands each round's history to the model
worker      a process; `actor` is what each of its threads does
transfers   large reads and writes, with a fork, an interrupt or an exit in the middle
signals     what SIGINT and SIGTERM do to a worker's main thread
stores      the three stores and their faults, seen without warmfs
history     what the workers write down
model       which reads and writes were possible; `limits` judges all else. Neither does I/O
sabotage    breaks warmfs, to show that the soak notices
"""
