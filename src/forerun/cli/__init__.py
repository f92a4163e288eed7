"""The command line: it parses the flags, calls the library and prints the result."""
