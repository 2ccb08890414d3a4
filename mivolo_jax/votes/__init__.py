"""Aggregating crowd votes into labels, and measuring the error of the voters.

The method is the one with which the MiVOLO paper labelled the LAGENDA data set.
"""
