"""From a JSON schema to Lark rules that allow its values, however they are spelt.

llguidance's own `%json` fixes the order of keys, and masks `\\/`, most `\\u` escapes and the exponent of a bounded
number. A model that meant one of those writes another value instead.

    schemas                     reads a schema: its keywords, references and alternatives
    shapes, objects, texts      what each alternative allows, and whether any value is left
    writer, members             the rules for those shapes
    strings, patterns, formats, numbers, digits     the terminals
    rules                       collects the definitions
    validation                  checks a finished value against what the rules have left out
"""
