"""Finds out why training fails (section 8.2 of the book).

`measurements` measures a model, the rules turn the measurements into findings with remedies,
and `report` presents both.
"""
