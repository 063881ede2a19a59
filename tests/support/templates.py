"""Small chat templates, each with the quirks of a family of real ones."""

from tests.support.models import CHAT_TEMPLATE
from tests.support.schemas import HERMES_TEMPLATE

_TURN = "<|start|>{{ m.role }}\n{{ m.content }}<|end|>"
_NEXT = "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
_RULE_APART = (
    "{% set rule = messages[0].content if messages[0].role == 'system' else '' %}"
    "{% set turns = messages[1:] if messages[0].role == 'system' else messages %}"
)
_ALTERNATE = "{{ raise_exception('roles must alternate') if (m.role == 'user') != (loop.index0 % 2 == 0) }}"

# One call in a turn and no text beside it. With tools, the first turn is taken for the user's.
LLAMA = (
    _RULE_APART
    + "<|start|>system\n{{ rule }}<|end|>"
    + "{% if tools %}<|start|>user\n{{ tools | tojson }}{{ turns[0].content + '<|end|>' }}{% endif %}"
    + "{% for m in (turns[1:] if tools else turns) %}{% if 'tool_calls' in m %}"
    + "{{ raise_exception('one call only') if m.tool_calls | length != 1 }}{% set f = m.tool_calls[0].function %}"
    + '<|start|>assistant\n{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}<|end|>'
    + "{% else %}<|start|>{{ m.role.replace('tool', 'ipython') }}\n{{ m.content }}<|end|>{% endif %}{% endfor %}"
    + _NEXT
)
# The system message goes into the last one, if that is the user's. Only the user's turn opens the assistant's.
MISTRAL = (
    _RULE_APART
    + "{% for m in turns %}"
    + _ALTERNATE
    + "{% if m.role == 'user' %}[INST]{{ rule if loop.last }} {{ m.content }}[/INST]"
    + "{% elif m.role == 'assistant' %}{{ m.content }}<|end|>{% else %}{{ raise_exception('no such role') }}{% endif %}"
    + "{% endfor %}"
)
GEMMA = (
    "{% for m in messages %}{{ raise_exception('no system role') if m.role == 'system' }}"
    + _ALTERNATE
    + _TURN
    + "{% endfor %}"
    + _NEXT
)
PHI = "{% for m in messages if m.role in ('user', 'assistant') %}" + _TURN + "{% endfor %}" + _NEXT
# Only the last system message, no earlier thoughts, and it begins a thought itself.
DEEPSEEK = (
    "{{ (messages | selectattr('role', 'eq', 'system') | map(attribute='content') | list or [''])[-1] }}"
    "{% for m in messages if m.role != 'system' %}<|start|>{{ m.role }}\n"
    "{{ m.content.split('</think>')[-1] if m.role == 'assistant' else m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n<think>\n{% endif %}"
)
# Only the first system message. The model writes its own channels, and a thought ends as an earlier answer does.
GPT_OSS = (
    _RULE_APART
    + "{{ rule }}{% for m in turns if m.role != 'system' %}{% set last = loop.last and not add_generation_prompt %}"
    + "{% if m.role == 'user' %}<|start|>user {{ m.content }}<|done|>{% else %}"
    + "{% if last and m.thinking %}<|start|>assistant analysis {{ m.thinking }}<|done|>{% endif %}"
    + "<|start|>assistant final {{ m.content }}{{ '<|return|>' if last else '<|done|>' }}{% endif %}{% endfor %}"
    + "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
TEMPLATES = {
    "plain": CHAT_TEMPLATE,
    "qwen": HERMES_TEMPLATE,
    "no earlier calls": "{{ tools | tojson if tools }}{# <tool_call> #}" + CHAT_TEMPLATE,
    "only the tools' names": HERMES_TEMPLATE.replace("tools | tojson", "tools | map(attribute='function.name') | join"),
    "only parts": CHAT_TEMPLATE.replace("message.content", "message.content[0].text"),
    "llama": LLAMA,
    "mistral": MISTRAL,
    "gemma": GEMMA,
    "phi": PHI,
    "deepseek": DEEPSEEK,
    "gpt-oss": GPT_OSS,
}
