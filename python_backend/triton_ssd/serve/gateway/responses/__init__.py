"""OpenAI's Responses API.

body, conversation, tools   from a request to a chat completion
answer, items               from its blocks to a response or its events
memory                      recent output items, to which a later request may refer
"""
