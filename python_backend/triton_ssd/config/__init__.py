"""The settings, the plans for both models that follow from them, and the model repository that carries them.

settings_schema  every setting, with the types of `value_types`. `settings` and `key_file` read them.
plans            from the settings to an `EnginePlan` for each model, whose KV memory `division` divides
memory           whether those plans fit
preparation      all that happens before a model loads, with the choices of `engine`, `drafts` and `context`
repository       the files that Triton loads

Those choices depend on what is installed or how much memory is free, which changes as the models load. So each is made
once and written into the settings. From there on, every process plans as if the user had named it.
"""
