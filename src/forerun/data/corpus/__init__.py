"""Text readers, vocabularies and the token store."""
