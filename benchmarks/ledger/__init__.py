"""The ledger of a large site: its size, its reports, and its CPU time beside a cycle's."""
