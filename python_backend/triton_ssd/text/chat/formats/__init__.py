"""How a family of models marks its thoughts, its content and its tool calls. A format is one declaration.

declaration, spellings      what a declaration consists of
catalog                     the declarations
layout                      the parts of one that apply to a request
grammar, argument_grammar   hold an answer to its layout
schema_trial                writes the rules for schemas and patterns, and tries them in the sandbox
markers                     writes fixed text for the grammars
writer                      writes calls into a prompt, where the template does not
parser, arguments, scanner  split an answer by its layout, as it comes
"""
