"""Asks for JSON that matches a schema: python grpc_json.py 127.0.0.1:9000"""

import json
import sys

from moesaic.client import Client

schema = {
    "type": "object",
    "properties": {"capital": {"type": "string", "maxLength": 20}},
    "required": ["capital"],
    "additionalProperties": False,
}
question = {"role": "user", "content": "What is the capital of France? Answer in JSON."}
with Client(sys.argv[1], timeout=120) as client:
    reply = client.generate([question], json_schema=json.dumps(schema), temperature=0)
print(json.loads(reply.choices[0].text)["capital"])
