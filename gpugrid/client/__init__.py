"""The submitter's side: jobs split into tasks, and results gathered in order."""
