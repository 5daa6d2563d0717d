"""Chat templates for the tiny models, written to behave as the real families' do.

All mark turns alike, so that one tokenizer serves them.
"""

from textwrap import dedent

TEMPLATE_DATE = "26 Jul 2024"
"""What `LLAMA` writes in Stereotax, whatever the day."""


def _join_lines(source):
    return "".join(line.strip() for line in dedent(source).splitlines())


PLAIN = _join_lines(r"""
    {% for message in messages %}
        {{ '<|im_start|>' + message.role + '\n' + message.content + '<|im_end|>\n' }}
    {% endfor %}
    {% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}
""")
"""Ignores tools and tool calls."""

GEMMA = PLAIN.replace("message.content", "message.content | trim")
"""Trims each message."""

LLAMA = "{{ date_string | default(strftime_now('%d %b %Y')) + '\\n' }}" + GEMMA
"""Also writes today's date, unless it is given `date_string`."""

MISTRAL = _join_lines(r"""
    {% for message in messages if message.role != 'system' %}
        {% if message.role == 'user' %}
            {{ '<|im_start|>user\n' }}
            {% if loop.last and messages[0].role == 'system' %}
                {{ messages[0].content + '\n\n' }}
            {% endif %}
            {{ message.content + '<|im_end|>' }}
        {% elif message.role == 'assistant' %}
            {{ ' ' + message.content | trim + eos_token }}
        {% else %}
            {{ raise_exception('no turn has the role ' + message.role) }}
        {% endif %}
    {% endfor %}
""")
"""Writes a space before a reply, and the system message only if a user's turn is the last."""

QWEN3 = _join_lines(r"""
    {% if tools %}{{ '<|im_start|>system\n' + tools | tojson + '<|im_end|>\n' }}{% endif %}
    {% for message in messages if message.role != 'developer' %}
        {{ '<|im_start|>' + message.role + '\n' }}
        {% if message.role == 'assistant' %}
            {% set thought, _, reply = message.content.rpartition('</think>') %}
            {% set later_roles = messages[loop.index:] | map(attribute='role') | list %}
            {% if loop.last or (thought and 'user' not in later_roles) %}
                {{ '<think>\n' + thought.replace('<think>', '').strip('\n') + '\n</think>\n\n' }}
            {% endif %}
            {{ reply.lstrip('\n') }}
            {% for call in message.tool_calls %}
                {{ '<call>' + call.function | tojson + '</call>' }}
            {% endfor %}
        {% else %}
            {{ message.content }}
        {% endif %}
        {{ '<|im_end|>\n' }}
    {% endfor %}
    {% if add_generation_prompt %}
        {{ '<|im_start|>assistant\n' }}
        {% if enable_thinking is false %}{{ '<think>\n\n</think>\n\n' }}{% endif %}
    {% endif %}
""")
"""Drops a developer message and earlier turns' thoughts, and gives a last reply a closed one."""

QWEN2 = PLAIN.replace("in messages", "in messages if message.role != 'developer'")
"""Drops a developer message."""
