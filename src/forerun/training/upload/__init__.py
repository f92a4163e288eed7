"""`--upload_to`: a copy of the run that outlives its machine. docs/uploads.md has the rules."""
