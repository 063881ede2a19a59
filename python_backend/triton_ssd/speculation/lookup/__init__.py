"""Lookup: text tends to go on as it did where the same tokens stood before.

source    the matches of a round as a source of nodes, which is all that the rest of the algorithm knows
search    finds them in a request's own text, in its prediction and in earlier answers
answers   the store of those, by tenant and salt
ngrams    the index of each text
"""
