"""Small chat templates that behave as the published ones do, and a tokenizer for them."""

from benchmarks.templates import save_tokenizer

_TOOLS = "{% if tools %}<|tools|>{{ tools | tojson }}<|stop|>\n{% endif %}"
_CALLS = """{% for call in message.tool_calls or [] -%}
<call>{{ call.function.name }}{{ call.function.arguments | tojson }}</call>
{%- endfor %}"""
_LAST_QUESTION = """{% set state = namespace(question=0) %}
{% for message in messages %}{% if message.role == 'user' %}{% set state.question = loop.index %}{% endif %}{% endfor %}
"""

# It has no place for tools or reasoning.
PLAIN = """{% for message in messages %}<|{{ message.role }}|>{{ message.content }}<|stop|>{{ '\\n' }}{% endfor %}
{% if add_generation_prompt %}<|assistant|>{% endif %}"""
# It keeps reasoning only since the last question, and gives the last answer an empty block if it has none.
FORGETS_REASONING = (
    _LAST_QUESTION
    + _TOOLS
    + """{% for message in messages %}<|turn|>{{ message.role }}{{ '\\n' }}
{%- if message.role == 'assistant' and loop.index > state.question and (loop.last or message.reasoning_content) -%}
<think>{{ message.reasoning_content or '' }}</think>
{%- endif %}{{ message.content }}"""
    + _CALLS
    + """<|stop|>{{ '\\n' }}{% endfor %}{% if add_generation_prompt %}<|turn|>assistant{{ '\\n' }}{% endif %}"""
)
# A turn has no ending: the next role's tag ends it. The generation prompt opens the reasoning.
NO_ENDING = (
    _TOOLS
    + """{% for message in messages %}
{{- {'assistant': '<|bot|>', 'tool': '<|result|>'}.get(message.role, '<|human|>') }}
{%- if message.role == 'assistant' %}<think>{{ message.thinking or '' }}</think>{% endif %}{{ message.content }}"""
    + _CALLS
    + "{% endfor %}{% if add_generation_prompt %}<|bot|><think>{% endif %}"
)
DATED = "Today is {{ strftime_now('%d %b %Y') }}. " + PLAIN


def tokenizer_with(template, folder):
    save_tokenizer(template, str(folder))
    return folder
