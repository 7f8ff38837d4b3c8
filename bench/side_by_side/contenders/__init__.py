"""One adapter for each contender. Each module has:

PACKAGE               the distribution whose version is reported
FORMATS               the weight formats that it serves
load(layer, weights)  the weights in its own layout; called once for each cold copy, and never timed
variants(row)         the ways to run the whole layer that are worth trying, by name; none for a row it cannot serve
"""
