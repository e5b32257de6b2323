"""Running read requests: their threads, their number, retries and hedges."""
