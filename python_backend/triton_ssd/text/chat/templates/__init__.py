"""Fits a chat to a model's own template, so that all that it says reaches the prompt.

template       renders a chat, and checks that nothing of it is lost
rewrites       plainer ways to say the same, and the order in which they are tried
call_rewrites  those for tools, calls and results
tool_prompt    tools and schemas as ordinary text, for a template that knows none
tool_results   puts each result in the place of its call
preambles      text before a call, where the template has no place for it
prefix         a last message that the model continues
raw_answers    an earlier answer that comes back with its markers in it
escaping       keeps a message's text from becoming special tokens
files          reads the file of --chat-template
"""
