"""An agent on OpenAI's SDK for the task of the two drawers. It asks a sub-agent, and summarises its history."""

import asyncio

import openai

CLIENT = openai.AsyncOpenAI(api_key="replaced for each episode")
DIGITS = {"x": "3", "y": "7"}
TOOLS = [{"type": "function", "function": {"name": name}} for name in DIGITS]


async def play(task, endpoint):
    client = CLIENT.with_options(base_url=endpoint.base_url, api_key=endpoint.api_key)

    async def ask(messages, **options):
        reply = await client.chat.completions.create(model="any", messages=messages, tools=TOOLS, **options)
        return reply.choices[0].message

    def user(text):
        return {"role": "user", "content": text}

    first = await ask(task.messages)
    calls = first.tool_calls or []
    results = [{"role": "tool", "tool_call_id": c.id, "content": DIGITS.get(c.function.name, "?")} for c in calls]
    history = [*task.messages, first, *(results or [user("Go on.")])]
    answer, helper = await asyncio.gather(ask(history), ask([user("Help me.")], max_tokens=6))
    summary = await ask([user(f"Summarise: {answer.content} {helper.content}")], max_tokens=6)
    await ask(
        [*task.messages, {"role": "assistant", "content": f"So far: {summary.content}"}, user("And?")], max_tokens=6
    )
    task.extra["helper"] = helper.content
    return answer.content or ""
