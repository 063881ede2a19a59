"""Lookup: text tends to go on as it did where the same tokens stood before.

This is prompt lookup, which vLLM calls `ngram`, extended to a request's prediction and to earlier answers.

source    a round's matches as a source of nodes, which is all that the rest of the algorithm sees
search    finds the matches
answers   stores earlier answers, by tenant and salt
ngrams    the index of one text
"""
