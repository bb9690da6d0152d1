"""The papers' results tables: `python -m benchmarks.tables --help`."""
