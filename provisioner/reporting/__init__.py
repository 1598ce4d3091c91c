"""What the service tells people: the report of a cycle, and each form in which it is shown."""
