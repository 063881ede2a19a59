"""Fits a chat to a model's own template, so that all that it says reaches the prompt.

template        renders a chat, and checks that nothing of it is lost
files           reads a template that the tokenizer does not
habits, turns   what a few made-up chats show of a template
rewrites        plainer ways to say the same, with `call_rewrites` for tools, calls and results
tool_results    puts each result in the place of its call
preambles       text before a call, where the template has no place for it
tool_prompt     tools and schemas as ordinary text, for a template that knows none
"""
