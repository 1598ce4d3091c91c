"""The only importer of htcondor2 and classad2.

Queries and evaluations hold the GIL and have no deadline, so they run in `workers`, and return plain data.
"""
