"""The only importer of htcondor2 and classad2.

Queries and evaluations hold the GIL and have no deadline, so they run in `workers`, and return plain data.
"""

import warnings

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # a host with no HTCondor configuration is normal
    import htcondor2  # noqa: F401  # without it, functions such as stringListMember evaluate to an error
