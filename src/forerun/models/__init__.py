"""Models as plain modules, with a folder for each family, and their files."""
