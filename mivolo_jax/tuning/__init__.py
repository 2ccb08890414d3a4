"""`mivolo tune`: select the fastest correct implementation of each operation on this GPU."""
