"""From a conversation to a prompt, and from an answer to its thoughts, content and calls.

Each imports only from those below it:

format_summary  what the start and `doctor` say of the format
tokenizer       the way in: the target's tokenizer with its template and format
detection/      learns a template's format, quirks and end tokens from made-up chats
templates/      fits a chat to a model's own template
conversation    a chat on its way to the template
stop_strings    where a request's stop strings end an answer
formats/        how each family marks its answers, with the grammar and the parser that follow from that
"""
