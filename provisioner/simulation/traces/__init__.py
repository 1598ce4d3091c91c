"""The formats of a file of past jobs. Each reader yields a record for each job, or why it has none."""
