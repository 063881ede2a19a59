"""Tokens, with no notion of a chat.

files        loads a tokenizer, and finds or makes its tokenizer.json for grammars
vocabulary   what each id stands for, to check that a draft shares the target's tokenizer
detokenizer  turns tokens into text as they come
offsets      where each token stands in that text
"""
