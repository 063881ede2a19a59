"""From a JSON schema to Lark rules that allow its values, however they are spelt.

    schemas                                  reads a schema: its keywords, references and alternatives
    shapes, objects, strings                 what each alternative allows, and whether any value is left
    writer, members                          the rules for those shapes
    numbers, patterns, formats, characters   the terminals
    rules                                    collects the definitions
    validation, answer_check                 check a finished value against what the rules have left out
    sandbox                                  runs that work in processes with limits

llguidance's own `%json` (1.7 to 1.9) falls short in each part. Where a valid spelling is masked, a model writes another
value. And since `%json` is a whole rule, it can neither hold a rule of ours nor stand in a tagged value's terminal.

    objects    It fixes the order of keys, and refuses `propertyNames` and overlapping `patternProperties`.
    strings    It masks `\\/`. It masks `\\u00e9` in a name, an `enum` or a pattern, and in 1.7 in any string.
    numbers    It masks the exponent of a bounded number, and the spellings 1.0 and 1e3 of an integer.
    patterns   It has no lookahead, which pydantic and zod write.
    formats    It allows 2021-02-29, and lacks `uri-reference` and the JSON pointers.
    schemas    It ignores OpenAPI's `nullable`, and refuses a whole schema for one malformed keyword.
"""
