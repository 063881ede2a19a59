"""Between text and tokens.

tokens     a tokenizer's files and vocabulary, and turning an answer's tokens back into text
chat       from a conversation to a prompt, and from an answer to its thoughts, content and calls
grammars   from a JSON schema to the rules that hold an answer to it
"""
