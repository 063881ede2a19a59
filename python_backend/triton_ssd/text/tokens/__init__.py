"""Tokens, with no notion of a chat.

files         loads a tokenizer
vocabulary    what each id stands for, for comparing two tokenizers
detokenizer   turns tokens into text as they come, and `places` tells where each one stands in it
"""
