"""Has the model call a tool, and use its result: python grpc_tool_call.py 127.0.0.1:9000"""

import json
import sys

from moesaic.client import Client, messages

FORECASTS = {"Oslo": "rain", "Rome": "sun"}

schema = {
    "properties": {"city": {"enum": list(FORECASTS)}},
    "required": ["city"],
    "additionalProperties": False,
}
chat = messages.Chat(
    messages=[{"role": "user", "content": "How is the weather in Oslo?"}],
    tools=[{"name": "forecast", "parameters_json": json.dumps(schema)}],
    tool_choice={"name": "forecast"},
)
with Client(sys.argv[1], timeout=120) as client:
    [call] = client.generate(chat, temperature=0).choices[0].tool_calls
    result = FORECASTS[json.loads(call.arguments_json)["city"]]
    print(f"{call.name}({call.arguments_json}) = {result}")

    chat.messages.add(role="assistant", tool_calls=[call])
    chat.messages.add(role="tool", tool_call_id=call.id, content=result)
    chat.tool_choice.CopyFrom(messages.ToolChoice(mode=messages.TOOL_MODE_NONE))
    for message in client.stream(chat, max_tokens=16):
        print(message.choices[0].text, end="", flush=True)
print()
