"""What is timed. Each workload is `function(client, job, clock)` and runs in a fresh process.

It imports and prepares what it needs, times each phase in `with clock("phase"):`, and returns a
`Claim` for every piece of data it read or wrote, which the runner checks. A workload that keeps
its data computes the claims after the clock stops. One that drops its data as it goes compares it
with the source on the clock, at the speed of memory, whatever the client.
"""
