"""The ledger: pilots, job runs and their cost, in SQLite or PostgreSQL. See docs/ledger.md.

`records` and `answers` are plain data, and do not import SQLAlchemy.
"""
