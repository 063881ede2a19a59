"""From a conversation to a prompt, and from an answer to its thoughts, content and calls.

tokenizer       the way in: the target's tokenizer with its template and format
conversation    a chat on its way to the template
templates/      fit a chat to a model's own template
formats/        how each family marks its answers, with the grammar and the parser that follow from that
special         keeps a message's text from becoming special tokens, which `added_tokens` sorts by their part
prefix          a last message that the model continues
raw_answers     an earlier answer that comes back with its markers in it
stop_strings    where a request's stop strings end an answer
format_summary  what the start and `doctor` say of the format
"""
