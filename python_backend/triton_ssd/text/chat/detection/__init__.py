"""Learns about a chat template by having it render a few made-up chats, so that no model needs settings.

samples       what it writes for an answer, a thought and a call
matching      finds the format in the catalog that reads those samples back
declared      builds a format from a tokenizer's `response_template`, where the catalog has none
quirks        the rewrites that it needs for every chat with tools
added_tokens  which tokens end an answer, which an answer keeps, and which only the template may write
"""
