"""The page of one run or of several. It needs their folders, and no torch."""
