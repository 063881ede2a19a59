"""The `triton-ssd` command.

main                 the entry point, which imports a command only when it is named
serve, talk, doctor, tune, bench, profile, export   the commands
options              the flags of the settings; `request_flags` and `bench_flags` have others
help                 sections in the help, and errors for a wrong or repeated flag
console              progress, and starting a server with it
connect              finds or starts a server for `generate` and `chat`
measuring            what `bench`, `tune` and `profile` share
"""
