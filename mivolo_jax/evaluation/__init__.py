"""Evaluation of a model on a data set: metrics, confidence intervals and reports.

A *view* is the set of model inputs that an evaluation uses, such as "face", "body" or "both".
A *sample* is one labelled person, scored in one view.
"""
