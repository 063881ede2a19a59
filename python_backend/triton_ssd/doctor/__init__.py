"""`triton-ssd doctor`: whether this installation is right, and what to do if not.

examination   the steps in their order, each of which gives `findings`
installation  the software and the machine
conformity    the conformance checks on one engine, which `isolation` runs in a process of its own
serving       a real server in every mode
report        prints the findings, after `redaction` has hidden the secrets
imports, vllm_image   the last steps of the builds of the gpu and vllm images
"""
