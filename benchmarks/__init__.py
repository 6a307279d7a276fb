"""Benchmarks beside peers. Each is a module whose `measure_rows()` yields the rows of a table."""
