"""Readers that convert the files of a data set, in any supported layout, to records."""
